import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lowtide.jax import linear_cross_entropy


def plain(hidden, weight, labels, bias, reduction="mean", label_smoothing=0, logit_scale=1, soft_cap=None):
    logits = (hidden @ weight.T + bias) * logit_scale
    logits = logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)
    wanted = (1 - label_smoothing) * jax.nn.one_hot(labels, len(weight)) + label_smoothing / len(weight)
    losses = jnp.where(labels != -100, -(wanted * jax.nn.log_softmax(logits)).sum(-1), 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (labels != -100).sum()}[reduction]


RANDOM = np.random.default_rng(0)
ARRAYS = [RANDOM.standard_normal(shape, np.float32) for shape in ((3, 11, 8), (50, 8), (50,))]
LABELS = np.where(RANDOM.random((3, 11)) < 0.3, -100, RANDOM.integers(50, size=(3, 11)))


def results(function, labels=LABELS, **options):
    def run(*arrays):
        loss, pull = jax.vjp(
            lambda hidden, weight, bias: function(hidden, weight, labels, bias=bias, **options), *arrays
        )
        return loss, *pull(jnp.linspace(2, 3, loss.size).reshape(loss.shape))

    return jax.jit(run)(*ARRAYS)


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"reduction": "sum", "label_smoothing": 0.1, "logit_scale": 0.3, "soft_cap": 2.5}],
)
def test_it_equals_plain(options):
    for found, expected in zip(
        results(linear_cross_entropy, slice_tokens=7, **options), results(plain, **options), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_a_batch_without_labels_has_zero_gradients():
    loss, *gradients = results(linear_cross_entropy, np.full((3, 11), -100))
    assert np.isnan(loss)
    assert not any(gradient.any() for gradient in gradients)


def test_memory_hardly_grows_with_the_tokens():
    def temporary_bytes(tokens):
        shapes = [((tokens, 16), "float32"), ((20_000, 16), "float32"), ((tokens,), "int32")]
        step = jax.jit(jax.value_and_grad(linear_cross_entropy, (0, 1)))
        return step.lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 1.05 * temporary_bytes(2048) < 2048 * 20_000 * 4 / 2


def test_bad_input_is_named_or_gives_nan():
    loss = functools.partial(linear_cross_entropy, ARRAYS[0])
    with pytest.raises(ValueError, match=r"kernel\.T"):
        loss(ARRAYS[1].T, LABELS)
    with pytest.raises(ValueError, match="reduction"):
        loss(ARRAYS[1], LABELS, reduction="all")
    assert np.isnan(loss(ARRAYS[1], np.full((3, 11), -1)))
