"""Memory budgets for JAX."""

from lowtide.jax._export import export
from lowtide.jax._load import load

__all__ = ["export", "load"]
