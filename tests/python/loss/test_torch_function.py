import itertools

import pytest
import torch
from torch.nn import functional

from lowtide.torch import linear_cross_entropy
from support.loss import assert_near


def plain(hidden, weight, labels, bias=None, logit_scale=1.0, soft_cap=None, slice_tokens=None, **options):
    logits = functional.linear(hidden, weight, bias) * logit_scale
    logits = logits if soft_cap is None else soft_cap * torch.tanh(logits / soft_cap)
    loss = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
    return loss.view(labels.shape) if loss.ndim else loss


def problem(dtype=torch.float32, tokens=11):
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape, dtype=dtype) for shape in ((3, tokens, 8), (50, 8), (50,)))
    labels = torch.randint(50, (3, tokens)).masked_fill(torch.rand(3, tokens) < 0.3, -100)
    return hidden.requires_grad_(), weight.requires_grad_(), bias.requires_grad_(), labels


def results(function, hidden, weight, bias, labels, **options):
    loss = function(hidden, weight, labels, bias=bias, **options)
    factors = torch.linspace(2, 3, loss.numel(), dtype=loss.dtype).view_as(loss)
    return loss, *torch.autograd.grad(loss, [t for t in (hidden, weight, bias) if t.requires_grad], factors)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_combination_of_options_equals_plain(reduction):
    for smoothing, scale, cap, tokens in itertools.product((0, 0.1), (1, -0.3), (None, 2.5), (None, 1, 7)):
        options = {"label_smoothing": smoothing, "logit_scale": scale, "soft_cap": cap, "slice_tokens": tokens}
        found, expected = (
            results(f, *problem(), reduction=reduction, **options) for f in (linear_cross_entropy, plain)
        )
        assert_near(found, expected)


@pytest.mark.parametrize("frozen", range(3))
def test_frozen_tensors_get_no_gradient(frozen):
    tensors = problem(torch.float64)
    tensors[frozen].requires_grad_(False)
    assert_near(results(linear_cross_entropy, *tensors), results(plain, *tensors), 1e-12)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [0, 5])
def test_a_batch_without_labels_behaves_as_in_plain(reduction, tokens):
    *tensors, labels = problem(tokens=tokens)
    options = {"reduction": reduction, "ignore_index": 3}
    found, expected = (results(f, *tensors, labels.fill_(3), **options) for f in (linear_cross_entropy, plain))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_no_less_exact_than_plain(dtype):
    tensors = problem(tokens=200)
    exact = results(plain, *tensors)
    with torch.autocast("cpu", dtype):
        found, rough = (results(f, *tensors, slice_tokens=4) for f in (linear_cross_entropy, plain))
    assert [t.dtype for t in found] == [t.dtype for t in rough]
    assert not torch.equal(found[0], exact[0])
    for ours, theirs, truth in zip(found[1:], rough[1:], exact[1:], strict=True):
        assert (ours - truth).norm() < 1.2 * (theirs - truth).norm()


def test_a_second_backward_pass_gives_the_same_gradients():
    hidden, weight, _, labels = problem()
    loss = linear_cross_entropy(hidden, weight, labels)
    first = torch.autograd.grad(3 * loss, (hidden, weight), retain_graph=True)
    assert_near(torch.autograd.grad(3 * loss, (hidden, weight), retain_graph=True), first)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss, hidden, create_graph=True)


def test_it_runs_on_meta_tensors():
    found = results(linear_cross_entropy, *(t.to("meta") for t in problem()))
    assert [t.shape for t in found] == [t.shape for t in results(plain, *problem())]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.ones(8, 50)}, ValueError, r"\[vocabulary, width\]"),
        ({"labels": torch.zeros(33, dtype=torch.long)}, ValueError, "one entry per token"),
        ({"labels": torch.zeros(3, 11)}, ValueError, "class numbers"),
        ({"labels": torch.full((3, 11), 50)}, IndexError, "label 50 is outside"),
        ({"labels": torch.full((3, 11), -1)}, IndexError, "label -1 is outside"),
        ({"bias": torch.ones(1)}, ValueError, r"bias must be \[50\]"),
        ({"reduction": "batchmean"}, ValueError, "batchmean"),
        ({"label_smoothing": 2.0}, ValueError, "label_smoothing"),
        ({"soft_cap": 0.0}, ValueError, "soft_cap"),
        ({"slice_tokens": 0}, ValueError, "slice_tokens"),
    ],
)
def test_bad_input_is_named(change, error, message):
    hidden, weight, _, labels = problem()
    with pytest.raises(error, match=message):
        linear_cross_entropy(**{"hidden": hidden, "weight": weight, "labels": labels} | change)
