"""The output projection and the cross-entropy as one function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from lowtide import _core
from lowtide.jax import _internals

Head = tuple[jax.Array, jax.Array | None]
SliceLosses = Callable[[jax.Array, Head, jax.Array], jax.Array]


def linear_cross_entropy(
    hidden: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    *,
    bias: jax.Array | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    slice_tokens: int | None = None,
) -> jax.Array:
    """The cross-entropy of `hidden @ weight.T + bias` against `labels`, without ever holding whole logits.

    `hidden` is [..., width], `weight` is [vocabulary, width], and `labels` has the shape of `hidden` less its last
    dimension; nothing is shifted. "mean" is over the labels other than `ignore_index`. A label outside the vocabulary
    gives NaN. The logits z are multiplied by `logit_scale`, and then become `soft_cap * tanh(z / soft_cap)`.
    `slice_tokens` tokens are projected at a time. The result is float32, or float64 for float64 inputs.
    """
    _core.check_loss_options(reduction, label_smoothing, logit_scale, soft_cap, slice_tokens)
    hidden, weight, labels = map(jnp.asarray, (hidden, weight, labels))
    _check_arrays(hidden, weight, labels, bias)
    dtype = jnp.result_type(hidden, weight, jnp.float32)

    def slice_losses(rows: jax.Array, head: Head, targets: jax.Array) -> jax.Array:
        logits = jnp.einsum("tw,vw->tv", rows, head[0], preferred_element_type=dtype)
        logits = (logits if head[1] is None else logits + head[1]) * logit_scale
        if soft_cap is not None:
            logits = soft_cap * jnp.tanh(logits / soft_cap)
        # A mask fuses with its neighbours, where a gather's gradient would be a scatter into one more buffer.
        picked = jnp.where(jnp.arange(logits.shape[1]) == targets[:, None], logits, 0).sum(1)
        if label_smoothing:
            picked = (1 - label_smoothing) * picked + label_smoothing * logits.mean(1)
        losses = jnp.where((targets >= 0) & (targets < logits.shape[1]), jax.nn.logsumexp(logits, 1) - picked, jnp.nan)
        return jnp.where(targets == ignore_index, 0, losses)

    # XLA holds about three copies of a slice's logits.
    tokens = slice_tokens or _core.slice_tokens(3 * dtype.itemsize * weight.shape[0], jax.default_backend() == "cpu")
    flat_labels = labels.reshape(-1).astype(jnp.int32)
    rows, targets = _sliced(hidden.reshape(-1, weight.shape[1]), flat_labels, tokens, ignore_index)
    # In float16, gradients that the loss scale has not yet multiplied would underflow.
    if reduction == "none" or jnp.float16 in (hidden.dtype, weight.dtype):
        losses = jax.lax.map(
            jax.checkpoint(lambda part: slice_losses(part[0], (weight, bias), part[1])), (rows, targets)
        )
        if reduction == "none":
            return losses.reshape(-1)[: labels.size].reshape(labels.shape)
        total = losses.sum()
    else:
        total = _total(slice_losses, *_varying_alike((rows, (weight, bias), targets)))
    count = (flat_labels != ignore_index).sum()
    # Dividing by a count of zero must give NaN, yet leave the gradients zero.
    total = jnp.where(count > 0, total, 0)
    return total if reduction == "sum" else total / count


def _check_arrays(hidden: jax.Array, weight: jax.Array, labels: jax.Array, bias: jax.Array | None) -> None:
    if hidden.ndim < 1 or weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        problem = (
            f"hidden must be [..., width] and weight [vocabulary, width], but they are {hidden.shape} and "
            f"{weight.shape}. Pass a Flax kernel as `kernel.T`"
        )
    elif labels.shape != hidden.shape[:-1]:
        problem = f"labels must have one entry per token, {hidden.shape[:-1]}, not {labels.shape}"
    elif not jnp.issubdtype(labels.dtype, jnp.integer):
        problem = f"labels must be class numbers, not {labels.dtype} values. Soft labels need whole logits"
    elif bias is not None and jnp.shape(bias) != weight.shape[:1]:
        problem = f"bias must be {weight.shape[:1]}, not {jnp.shape(bias)}"
    else:
        return
    raise ValueError(f"linear_cross_entropy: {problem}.")


def _sliced(rows: jax.Array, labels: jax.Array, most_tokens: int, ignore_index: int) -> tuple[jax.Array, jax.Array]:
    """Equal slices along a new first axis, filled up with ignored tokens."""
    slices = (labels.size + most_tokens - 1) // most_tokens
    is_known = not jax.export.is_symbolic_dim(slices) and slices > 0
    length = (labels.size + slices - 1) // slices if is_known else most_tokens
    filling = slices * length - labels.size
    rows = jax.lax.pad(rows, jnp.zeros((), rows.dtype), [(0, filling, 0), (0, 0, 0)])
    labels = jax.lax.pad(labels, jnp.int32(ignore_index), [(0, filling, 0)])
    return rows.reshape(slices, length, rows.shape[1]), labels.reshape(slices, length)


def _varying_alike(arrays: Any) -> Any:
    """In a `shard_map`, the rule below would sum a replicated array's gradient over the devices, and JAX again."""

    def axes(array: jax.Array) -> frozenset[Any]:
        return _internals.varying_axes(jax.typeof(array))

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(wanted - axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    wanted = frozenset[Any]().union(*map(axes, jax.tree.leaves(arrays)))
    return jax.tree.map(cast, arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(slice_losses: SliceLosses, rows: jax.Array, head: Head, targets: jax.Array) -> jax.Array:
    return jax.lax.map(lambda part: slice_losses(part[0], head, part[1]).sum(), (rows, targets)).sum()


@_total.defjvp
def _total_jvp(slice_losses: SliceLosses, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Takes each slice's gradients while its logits are at hand, which saves projecting every token a second time."""
    rows, head, targets = primals

    def add_slice(sums: Head, part: tuple[jax.Array, jax.Array]) -> tuple[Head, tuple[jax.Array, jax.Array]]:
        differentiated = jax.value_and_grad(lambda rows, head: slice_losses(rows, head, part[1]).sum(), (0, 1))
        loss, (rows_gradient, head_gradient) = differentiated(part[0], head)
        return jax.tree.map(jnp.add, sums, head_gradient), (loss, rows_gradient)

    zeros = jax.tree.map(lambda array: jnp.zeros_like(array, jnp.result_type(array, jnp.float32)), head)
    head_gradient, (losses, rows_gradient) = jax.lax.scan(add_slice, zeros, (rows, targets))
    products = jax.tree.map(
        lambda gradient, tangent: (gradient.astype(losses.dtype) * tangent).sum(),
        (rows_gradient, head_gradient),
        tangents[:2],
    )
    return losses.sum(), sum(jax.tree.leaves(products))
