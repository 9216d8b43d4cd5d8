"""Puts code around the calls of a model's modules.

Forward hooks will not do: they miss Ctrl-C, and they are copied and pickled with the model. `Module.__call__` defers to
the attribute that `Module.compile` sets, which surrounds the hooks too and which copies leave out.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

Around = Callable[["Interceptor", torch.nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Interceptor:
    """Stands in one module's place, and passes each call to `around`."""

    def __init__(self, module: torch.nn.Module, path: str, around: Around) -> None:
        self.path = path
        self.name: str | None = None
        self.block: int | None = None
        self.around = around
        self.compiled = module._compiled_call_impl
        self._module = weakref.ref(module)
        module._compiled_call_impl = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        call = self.compiled or module._call_impl
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        return self.around(self, module, call, args, kwargs)

    def __bool__(self) -> bool:
        """Libraries take a true attribute to mean that the module is compiled."""
        return self.compiled is not None

    def remove(self) -> None:
        module = self._module()
        if module is not None and module._compiled_call_impl is self:
            del module._compiled_call_impl
            if self.compiled is not None:
                module._compiled_call_impl = self.compiled
