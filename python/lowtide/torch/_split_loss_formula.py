"""Logits as the formula that would give them."""

import dataclasses
from typing import Any

import torch
from torch.nn import functional

from lowtide.torch._loss import linear_cross_entropy


@dataclasses.dataclass(frozen=True)
class Formula:
    """`scale * linear(hidden, weight, bias)`; with a `cap`, `cap * tanh` of that; with a `factor`, `factor *
    log_softmax` of that. The vocabulary lies along `axis`, where `hidden` has its width."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    axis: int
    product_dtype: torch.dtype
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None
    factor: float | None = None

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return (self.hidden, self.weight) if self.bias is None else (self.hidden, self.weight, self.bias)

    @property
    def shape(self) -> torch.Size:
        sizes = self.hidden.shape
        return torch.Size((*sizes[: self.axis], self.weight.shape[0], *sizes[self.axis + 1 :]))

    @property
    def rows(self) -> torch.Tensor:
        return self.hidden.movedim(self.axis, -1)

    @property
    def is_linear(self) -> bool:
        return self.cap is None and self.factor is None

    def but(self, **changes: Any) -> "Formula":
        return dataclasses.replace(self, **changes)

    def with_hidden(self, hidden: torch.Tensor) -> "Formula":
        return self.but(hidden=hidden, axis=hidden.ndim - 1)

    def detached(self) -> "Formula":
        bias = None if self.bias is None else self.bias.detach()
        return self.but(hidden=self.hidden.detach(), weight=self.weight.detach(), bias=bias)

    def times(self, number: float) -> "Formula":
        if self.factor is not None:
            return self.but(factor=self.factor * number)
        return self.but(scale=self.scale * number) if self.cap is None else self.but(cap=self.cap * number)

    def values(self) -> torch.Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            operands = (tensor.to(self.product_dtype) for tensor in (self.rows, *self.tensors[1:]))
            logits = functional.linear(*operands).to(self.dtype)
            if self.scale != 1:
                logits = logits * self.scale
            if self.cap is not None:
                logits = logits.tanh() * self.cap
            if self.factor is not None:
                logits = logits.log_softmax(-1) * self.factor
            return logits.movedim(-1, self.axis).contiguous()

    def loss(self, labels: torch.Tensor, **options: Any) -> torch.Tensor:
        """The cross-entropy of the logits, whatever `factor` is."""
        scale, cap = (self.scale, None) if self.cap is None else (self.scale * self.cap, abs(self.cap))
        casts = self.hidden.dtype != self.product_dtype or self.weight.dtype != self.product_dtype
        with torch.autocast(self.hidden.device.type, self.product_dtype if casts else None, enabled=casts):
            return linear_cross_entropy(
                self.rows, self.weight, labels, bias=self.bias, logit_scale=scale, soft_cap=cap, **options
            )
