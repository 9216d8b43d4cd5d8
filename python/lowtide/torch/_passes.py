"""Tells the runtime when this thread is in a forward pass or a policy's region."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from lowtide.torch._runtime import runtime


class _Thread(threading.local):
    depth = 0
    module = ""
    repeating = False
    idle = False
    attached: tuple[object, ...] = ()


thread = _Thread()


def is_forward() -> bool:
    """Whether code that runs now makes activations. Checkpointing's second run, in the backward pass, does not."""
    return torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1 and not thread.repeating


def has_foreign_hooks() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and hooks[0] is not runtime().pack


@contextlib.contextmanager
def forward_pass() -> Iterator[None]:
    native = runtime()
    # Someone else's hooks, such as those of torch's own checkpoint, count on seeing every tensor.
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    with contextlib.nullcontext() if hooked else _hooks():
        failed = True
        native.enter_forward()
        try:
            thread.depth += 1
            yield
            failed = False
        except torch.OutOfMemoryError:
            native.explain_out_of_memory()
            raise
        finally:
            thread.depth -= 1
            native.leave_forward(failed)


@contextlib.contextmanager
def _hooks() -> Iterator[None]:
    advice = "lowtide cannot manage a forward pass that is inside torch.func.grad, vjp or jacrev, or that calls them."
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():
        raise RuntimeError(f"{advice} Use torch.autograd.grad, or remove() the budget first.")
    try:
        with torch.autograd.graph.saved_tensors_hooks(runtime().pack, runtime().unpack):
            yield
    except RuntimeError as error:
        if "support saved tensor hooks" in str(error):
            raise RuntimeError(f"{advice} Use torch.autograd.grad there.") from error
        raise


@contextlib.contextmanager
def region(scope: Any) -> Iterator[None]:
    native = runtime()
    failed = True
    native.enter_region(scope)
    try:
        yield
        failed = False
    finally:
        native.leave_region(failed)


def warn_of_names(scope: Any) -> str:
    warning: str = scope.take_warning()
    if warning:
        warnings.warn(warning, stacklevel=3)
    return warning
