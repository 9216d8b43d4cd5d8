"""`split_loss=True`: finds a model's output head, and makes it return lazy logits."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lowtide import _core
from lowtide._warn import warn
from lowtide.torch._blocks import find_blocks, is_sharded
from lowtide.torch._split_loss_logits import lazy_linear

_NOT_LINEAR = (
    "split_loss=True has no effect: the output head is quantised, compiled, sharded by itself or otherwise no plain "
    "linear layer. Call lowtide.torch.linear_cross_entropy in its place."
)
_NOT_CALLED = (
    "split_loss=True has had no effect: the model was trained without a call of its output head, or inside "
    "torch.compile. That is as it should be under a trainer that slices the loss itself."
)


def find_head(model: torch.nn.Module) -> torch.nn.Module | None:
    """The module that makes the logits: the one that transformers names, or else the widest linear layer that is not
    part of a repeated block."""
    names_head = False
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            names_head = True
            with contextlib.suppress(AttributeError, NotImplementedError):
                if isinstance(head := module.get_output_embeddings(), torch.nn.Module):  # type: ignore[operator]
                    return head
    layers = {path: module for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    blocks = set(find_blocks(model))

    def is_in_block(path: str) -> bool:
        parts = path.split(".")
        return any(".".join(parts[:length]) in blocks for length in range(len(parts)))

    outside = [layer for path, layer in layers.items() if not is_in_block(path)]
    candidates = outside or ([] if names_head else list(layers.values()))
    return max(reversed(candidates), key=lambda layer: layer.out_features, default=None)


def _weight_shape(head: torch.nn.Module) -> tuple[int, int]:
    if hasattr(head, "out_features") and hasattr(head, "in_features"):
        return head.out_features, head.in_features  # type: ignore[return-value]
    matrices = (parameter.shape for parameter in head.parameters() if parameter.ndim == 2)
    return max(((shape[0], shape[1]) for shape in matrices), default=(0, 0))


class _Deferring(TorchFunctionMode):
    """While the head runs, with its hooks and adapters, every projection onto the vocabulary is lazy."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self._vocabulary = vocabulary
        self.has_deferred = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not kwargs and torch.is_grad_enabled():
            hidden, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            is_plain = all(type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_nested for t in (hidden, weight))
            if is_plain and weight.shape == (self._vocabulary, *hidden.shape[-1:]) and weight.is_floating_point():
                self.has_deferred = True
                return lazy_linear(hidden, weight, bias)
        return function(*args, **(kwargs or {}))


class Head:
    """Runs a model's output head: lazily if `split`, and otherwise telling `account` how large the logits are."""

    def __init__(self, account: Any, split: bool) -> None:
        self._account = account
        self.is_split = split
        self._has_run = False
        self._warned: set[str] = set()
        self._undo = contextlib.ExitStack()

    def run(self, head: torch.nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return call(*args, **kwargs)
        self._has_run = True
        vocabulary, width = _weight_shape(head)
        if not self.is_split:
            if args and isinstance(args[0], torch.Tensor) and 0 < 2 * width <= vocabulary:
                self._account.set_logits_bytes(args[0].numel() // width * vocabulary * self._item_size(args[0]))
            return call(*args, **kwargs)
        # FSDP frees the weight of such a head as soon as it returns.
        if is_sharded(head):
            self._warn(_NOT_LINEAR)
            return call(*args, **kwargs)
        with _Deferring(vocabulary) as mode:
            result = call(*args, **kwargs)
        if not mode.has_deferred:
            self._warn(_NOT_LINEAR)
        return result

    def before_pass(self, model: torch.nn.Module, kwargs: dict[str, Any]) -> None:
        """TRL's fused head never calls the real one. It slices the loss itself, but thousands of tokens at a time."""
        if not self.is_split or self._has_run or not kwargs.get("fused_lm_head"):
            return
        kernel: Any = sys.modules.get("trl.kernels.chunked_logprob")
        head = find_head(model)
        if head is None or not hasattr(kernel, "TOKEN_CHUNK_SIZE"):
            return
        self._has_run = True
        self._undo.callback(setattr, kernel, "TOKEN_CHUNK_SIZE", kernel.TOKEN_CHUNK_SIZE)
        on_cpu = all(parameter.is_cpu for parameter in head.parameters())
        logit_bytes = 36 if on_cpu else 8  # Without Triton, its backward pass holds nine float32 copies of a slice.
        tokens = _core.slice_tokens(logit_bytes * _weight_shape(head)[0], on_cpu)
        kernel.TOKEN_CHUNK_SIZE = min(kernel.TOKEN_CHUNK_SIZE, tokens)

    def remove(self) -> None:
        self._undo.close()

    def check_has_run(self) -> None:
        if self.is_split and not self._has_run:
            self._warn(_NOT_CALLED)

    @staticmethod
    def _item_size(hidden: torch.Tensor) -> int:
        kind = hidden.device.type
        return (torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype).itemsize

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._account.note(message)
            warn(message)
