"""Memory budgets for PyTorch."""
