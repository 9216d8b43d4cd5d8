"""Memory budgets for JAX."""

from lowtide.jax._export import export
from lowtide.jax._load import load
from lowtide.jax._loss import linear_cross_entropy

__all__ = ["export", "linear_cross_entropy", "load"]
