"""Tells the runtime when this thread is in a forward pass, a policy's region or a call that could be run again."""

import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowtide.torch._runtime import lend, runtime

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_UNCHANGING = (type(None), bool, int, float, complex, str, bytes, slice, range, torch.dtype, torch.device, torch.Size)


class _Thread(threading.local):
    depth = 0
    module = ""
    in_call = False
    repeating = False
    idle = False
    attached: tuple[object, ...] = ()


thread = _Thread()
block_numbers = itertools.count()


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


def run_call(block: int, function: Callable[..., Any], arguments: Arguments, owner: torch.nn.Module | None) -> Any:
    """Calls `function`, and offers the runtime a way to do so again. `owner` has its parameters and buffers."""
    args, kwargs = arguments
    leaves, shape = pytree.tree_flatten(arguments)
    # Any other object may be changed by the call, as a key/value cache is.
    if thread.in_call or not all(isinstance(leaf, (torch.Tensor, *_UNCHANGING)) for leaf in leaves):
        return function(*args, **kwargs)
    modules = [] if owner is None else list(owner.modules())
    buffers = [(module._buffers, dict(module._buffers)) for module in modules if module._buffers]
    state = [t for m in modules for t in (*m._parameters.values(), *m._buffers.values()) if t is not None]
    modes = [module.training for module in modules]
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    constants = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def repeat(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        again = list(constants)
        for place, tensor in zip(places, tensors, strict=True):
            again[place] = tensor
        with _rewound(modules, modes, buffers):
            return _saved_by(function, pytree.tree_unflatten(again, shape))

    native = runtime()
    results: list[torch.Tensor] = []
    number = -1
    native.begin_call(block, [leaves[i] for i in places], state)
    try:
        thread.in_call = True
        result = function(*args, **kwargs)
        # A list or a dictionary among the arguments may have been added to.
        after = pytree.tree_leaves(arguments)
        if len(after) == len(leaves) and all(a is b for a, b in zip(after, leaves, strict=True)):
            results = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            number = lend(repeat)
        return result
    finally:
        thread.in_call = False
        native.end_call(results, number)


@contextlib.contextmanager
def _rewound(
    modules: list[torch.nn.Module], modes: list[bool], buffers: list[tuple[dict[str, Any], dict[str, Any]]]
) -> Iterator[None]:
    """Gives modules the mode and the buffer objects that they had. The runtime does the same for buffers' bytes."""
    present_modes = [module.training for module in modules]
    present_buffers = [dict(table) for table, _ in buffers]
    try:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for table, earlier in buffers:
            table.update(earlier)
        yield
    finally:
        for module, mode in zip(modules, present_modes, strict=True):
            module.training = mode
        for (table, _), present in zip(buffers, present_buffers, strict=True):
            table.update(present)


def _saved_by(function: Callable[..., Any], arguments: Arguments) -> list[torch.Tensor]:
    saved: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> int:
        saved.append(tensor.detach())
        return len(saved) - 1

    thread.repeating = True
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, saved.__getitem__):
            function(*arguments[0], **arguments[1])
    finally:
        thread.repeating = False
    return saved
