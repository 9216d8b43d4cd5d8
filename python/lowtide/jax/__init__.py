"""Memory budgets for JAX."""
