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

# The runtime calls back with a question's name, numbers, texts and tensors. The answer is a text and tensors.
Answer = tuple[str, list[torch.Tensor]]
Answerer = Callable[[list[int], list[str], list[torch.Tensor]], Answer]
_answerers: dict[str, Answerer] = {}


class Runtime:
    """The runtime's methods, each looked up once: that costs more than calling one."""

    def __init__(self) -> None:
        torch.ops.load_library(str(runtime_library()))
        self._library = torch.library.Library("lowtide", "IMPL")
        self._library.impl("callback", lambda what, *details: _answerers[what](*details), "CPU")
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


def answer(what: str) -> Callable[[Answerer], Answerer]:
    return lambda function: _answerers.setdefault(what, function)


@answer("repeat")
def _repeat(numbers: list[int], texts: list[str], tensors: list[torch.Tensor]) -> Answer:
    try:
        return "", _lent[numbers[0]](tensors)
    except torch.OutOfMemoryError as error:  # The runtime evicts and tries again.
        return repr(error), []


@answer("cap")
def _cap(numbers: list[int], texts: list[str], *_: Any) -> Answer:
    return "set" if set_cap(torch.device(texts[0]), None if numbers[0] < 0 else numbers[0]) else "", []


@answer("policy")
def _ask_policy(numbers: list[int], texts: list[str], *_: Any) -> Answer:
    op, name, module = texts
    tensor = _core.TensorInfo(op=op, name=name, module=module, bytes=numbers[1])
    return _core.function_policy(_lent[numbers[0]], "").place(tensor) or "", []


@answer("budget_error")
def _raise_budget_error(numbers: list[int], texts: list[str], *_: Any) -> Answer:
    raise BudgetError(texts[0], numbers[0], numbers[1], dict(zip(texts[1:], numbers[2:], strict=True)))


@answer("value_error")
def _raise_value_error(numbers: list[int], texts: list[str], *_: Any) -> Answer:
    raise ValueError(texts[0])
