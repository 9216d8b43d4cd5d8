"""Warnings that point at the user's own line."""

import sys
import warnings

_PASSED_OVER = {"lowtide", "torch", "jax", "contextlib"}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSED_OVER:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
