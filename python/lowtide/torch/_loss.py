"""The output projection and the cross-entropy as one function."""

import torch

from lowtide.torch._runtime import runtime


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    slice_tokens: int | None = None,
) -> torch.Tensor:
    """`cross_entropy(linear(hidden, weight, bias), labels)` to rounding, without ever holding whole logits.

    `hidden` is [..., width], `weight` is [vocabulary, width], and `labels` has the shape of `hidden` less its last
    dimension; nothing is shifted. The logits z are multiplied by `logit_scale`, and then become
    `soft_cap * tanh(z / soft_cap)`. `slice_tokens` tokens are projected at a time; by default, as many as suit the
    budget of the open step. The result is float32, or float64 for float64 inputs.
    """
    call = torch.compiler.disable(_call) if torch.compiler.is_compiling() else _call
    options = (reduction, ignore_index, label_smoothing, logit_scale, soft_cap, slice_tokens)
    return call(hidden, weight, labels, bias, *options)


def _call(*arguments: object) -> torch.Tensor:
    runtime()
    return torch.ops.lowtide.linear_cross_entropy(*arguments)
