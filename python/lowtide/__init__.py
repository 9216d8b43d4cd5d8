"""Train a neural network inside a memory budget.

`lowtide.torch` and `lowtide.jax` are imported on first use, so that each needs only its own framework.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from lowtide._errors import BudgetError

__all__ = ["BudgetError"]

if not TYPE_CHECKING:  # A type checker would take every missing name for a module.

    def __getattr__(name: str) -> ModuleType:
        if name in ("jax", "policies", "torch"):
            return importlib.import_module(f"lowtide.{name}")
        raise AttributeError(f"module 'lowtide' has no attribute {name!r}")
