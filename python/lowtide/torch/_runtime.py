"""Loads the C++ runtime, and answers when it calls back."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch

from lowtide import _core
from lowtide._errors import BudgetError
from lowtide.torch._build import runtime_library
from lowtide.torch._device import set_cap

_lent: dict[int, Callable[..., Any]] = {}
_numbers = itertools.count()
# What the modules above this one answer when the runtime asks a question by its name.
answers: dict[str, Callable[[], bool]] = {}


class Runtime:
    """The runtime's methods, each looked up once: that costs more than calling one."""

    def __init__(self) -> None:
        torch.ops.load_library(str(runtime_library()))
        self._library = torch.library.Library("lowtide", "IMPL")
        self._library.impl("callback", _callback, "CPU")
        self._native = torch.classes.lowtide.Runtime()
        self._native.connect()

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._native, name)
        setattr(self, name, method)
        return method


@functools.cache
def runtime() -> Runtime:
    return Runtime()


def lend(function: Callable[..., Any]) -> int:
    """Keeps a function for the runtime, which knows it by the number returned, until it has let go of it."""
    collect()
    number = next(_numbers)
    _lent[number] = function
    return number


def collect() -> None:
    if _lent:
        for number in runtime().take_released():
            _lent.pop(number, None)


def make_scope(policy: _core.Policy, offload_dir: str) -> Any:
    runtime()
    text, functions = _core.encode_policy(policy)
    return torch.classes.lowtide.Scope(text, [lend(function) for function in functions], offload_dir)


def folder_text(offload_dir: str | os.PathLike[str] | None) -> str:
    if offload_dir is None:
        return ""
    if not os.fspath(offload_dir):
        raise ValueError("offload_dir is empty. Name a folder on a local disk, or leave it out.")
    return os.path.expanduser(offload_dir)


def _callback(
    what: str, numbers: list[int], texts: list[str], tensors: list[torch.Tensor]
) -> tuple[str, list[torch.Tensor]]:
    if what == "repeat":
        try:
            return "", _lent[numbers[0]](tensors)
        except torch.OutOfMemoryError as error:  # The runtime evicts and tries again.
            return repr(error), []
    if what in answers:
        return "yes" if answers[what]() else "", []
    if what == "cap":
        return "set" if set_cap(torch.device(texts[0]), None if numbers[0] < 0 else numbers[0]) else "", []
    if what == "policy":
        return _ask_policy(_lent[numbers[0]], numbers, texts), []
    if what == "budget_error":
        raise BudgetError(texts[0], numbers[0], numbers[1], dict(zip(texts[1:], numbers[2:], strict=True)))
    raise ValueError(texts[0])


def _ask_policy(function: Callable[..., Any], numbers: list[int], texts: list[str]) -> str:
    op, name, module = texts
    tensor = _core.TensorInfo(op=op, name=name, module=module, bytes=numbers[1])
    return _core.function_policy(function, "").place(tensor) or ""
