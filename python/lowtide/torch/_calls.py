"""Offers the runtime a way to run a block again, for kernels that it cannot replay one by one."""

import contextlib
import itertools
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowtide.torch import _passes
from lowtide.torch._runtime import lend, runtime

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_UNCHANGING = (type(None), bool, int, float, complex, str, bytes, slice, range, torch.dtype, torch.device, torch.Size)
_OFFERS_AT_FIRST = 3
_OFFER_PERIOD = 32

_numbers = itertools.count()
_thread = threading.local()


class Block:
    """Code that is called again and again."""

    def __init__(self) -> None:
        self._number = next(_numbers)
        self._declined = 0

    def run(self, function: Callable[..., Any], arguments: Arguments, owner: torch.nn.Module | None) -> Any:
        """Calls `function`. `owner` has its parameters and buffers."""
        # An offer takes time, and most blocks never need one.
        self._declined += 1
        due = self._declined <= _OFFERS_AT_FIRST or self._declined % _OFFER_PERIOD == 0
        if due and not getattr(_thread, "in_call", False):
            leaves, shape = pytree.tree_flatten(arguments)
            # Any other object may be changed by the call, as a key/value cache is.
            if all(isinstance(leaf, (torch.Tensor, *_UNCHANGING)) for leaf in leaves):
                return self._offer(function, arguments, leaves, shape, owner)
        return function(*arguments[0], **arguments[1])

    def _offer(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        leaves: list[Any],
        shape: pytree.TreeSpec,
        owner: torch.nn.Module | None,
    ) -> Any:
        modules = [] if owner is None else list(owner.modules())
        state = [t for m in modules for t in (*m._parameters.values(), *m._buffers.values()) if t is not None]
        repeat = _repeater(function, leaves, shape, _Memento(modules))
        results: list[torch.Tensor] = []
        number = -1
        runtime().begin_call(self._number, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)], state)
        try:
            _thread.in_call = True
            result = function(*arguments[0], **arguments[1])
            # A list or a dictionary among the arguments may have been added to.
            if [id(leaf) for leaf in pytree.tree_leaves(arguments)] == [id(leaf) for leaf in leaves]:
                results = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
                number = lend(repeat)
            return result
        finally:
            _thread.in_call = False
            if runtime().end_call(results, number):
                self._declined = 0


class _Memento:
    """Modules' attributes and Python's generator. The runtime sees to the bytes of buffers and to torch's generator."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self.modules = modules
        self._tables = [(table, dict(table)) for module in modules for table in (vars(module), module._buffers)]
        self._random = random.getstate()

    def restore(self) -> None:
        for table, earlier in self._tables:
            for key in table.keys() - earlier.keys():
                del table[key]
            table.update(earlier)
        random.setstate(self._random)


def _repeater(
    function: Callable[..., Any], leaves: list[Any], shape: pytree.TreeSpec, earlier: _Memento
) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    """The result refers to none of the tensors among `leaves`."""
    constants = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def repeat(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        given = iter(tensors)
        again = [next(given) if leaf is torch.Tensor else leaf for leaf in constants]
        args, kwargs = pytree.tree_unflatten(again, shape)
        present = _Memento(earlier.modules)
        try:
            earlier.restore()
            with _collecting() as saved:
                function(*args, **kwargs)
            return list(saved)
        finally:
            present.restore()

    return repeat


@contextlib.contextmanager
def _collecting() -> Iterator[list[torch.Tensor]]:
    saved: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> int:
        saved.append(tensor.detach())
        return len(saved) - 1

    try:
        _passes.thread.repeating = True
        with torch.autograd.graph.saved_tensors_hooks(pack, saved.__getitem__):
            yield saved
    finally:
        _passes.thread.repeating = False
