"""Train a neural network inside a memory budget.

`lowtide.torch` and `lowtide.jax` are imported on first use, so that each needs only its own framework.
"""

import importlib as _importlib
import typing as _typing

from lowtide._errors import BudgetError

__all__ = ["BudgetError"]

if not _typing.TYPE_CHECKING:  # A type checker would take every missing name for a module.

    def __getattr__(name: str) -> _typing.Any:
        if name in ("jax", "policies", "torch"):
            return _importlib.import_module(f"lowtide.{name}")
        raise AttributeError(f"module 'lowtide' has no attribute {name!r}")
