"""One layer, written twice: what lowtide saves of it in PyTorch is held against stock JAX's residuals.

Each product's output has a size of its own, by which it is known on both sides.
"""

import math
import re

import pytest
import torch

import lowtide.torch
from lowtide import policies

jax = pytest.importorskip("jax")
ad_checkpoint = pytest.importorskip("jax.ad_checkpoint")

SHAPES = [(2, 128, 8), (8, 80), (80, 96), (112, 128, 1)]
ELEMENTS = {2 * 128 * 80: "first", 2 * 128 * 96: "second", 2 * 128 * 128: "scores", 2 * 112 * 128: "convolved"}
HOST = {"offload_src": "device", "offload_dst": "pinned_host"}
POLICIES = {
    "everything_saveable": lambda p: p.everything_saveable,
    "nothing_saveable": lambda p: p.nothing_saveable,
    "dots_saveable": lambda p: p.dots_saveable,
    "dots_with_no_batch_dims_saveable": lambda p: p.dots_with_no_batch_dims_saveable,
    "offload_dot_with_no_batch_dims": lambda p: p.offload_dot_with_no_batch_dims(**HOST),
    "save_only_these_names": lambda p: p.save_only_these_names("second", "scores"),
    "save_any_names_but_these": lambda p: p.save_any_names_but_these("second"),
    "save_and_offload_only_these_names": lambda p: p.save_and_offload_only_these_names(
        names_which_can_be_saved=["first"], names_which_can_be_offloaded=["scores"], **HOST
    ),
    "save_from_both_policies": lambda p: p.save_from_both_policies(
        p.dots_with_no_batch_dims_saveable, p.save_only_these_names("scores")
    ),
}


def layer(sin, convolve, name, x, w1, w2, kernel):
    first = name(x @ w1, "first")
    second = sin(name(sin(first) @ w2, "second"))
    scores = name(second @ second.mT, "scores")
    return sin(convolve(sin(scores), kernel)).sum()


def saved_by_jax(policy, capsys):
    def twin(*arguments):
        return layer(
            jax.numpy.sin, lambda x, k: jax.lax.conv(x, k, (1,), "VALID"), ad_checkpoint.checkpoint_name, *arguments
        )

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in SHAPES]
    ad_checkpoint.print_saved_residuals(jax.checkpoint(twin, policy=policy), *shapes)
    residuals = re.findall(r"^\w+(<host>)?\[([\d,]+)\] (?!from the argument)", capsys.readouterr().out, re.MULTILINE)
    return {
        (ELEMENTS[math.prod(map(int, shape.split(",")))], "offload" if host else "device") for host, shape in residuals
    }


def torch_twin(*arguments):
    return layer(torch.sin, torch.nn.functional.conv1d, lowtide.torch.checkpoint_name, *arguments)


def saved_by_lowtide(policy, folder):
    arguments = [torch.randn(shape, requires_grad=True) for shape in SHAPES]
    expected = torch.autograd.grad(torch_twin(*arguments), arguments)
    budget = lowtide.torch.Budget("1TiB")
    with budget.step():
        loss = lowtide.torch.checkpoint(torch_twin, policy=policy, offload_dir=folder)(*arguments)
        gradients = torch.autograd.grad(loss, arguments)
    tensors = budget.report().tensors
    budget.remove()
    assert all(map(torch.equal, gradients, expected))
    return {
        (ELEMENTS[t.bytes // 4], t.placement) for t in tensors if t.placement != "remat" and t.bytes // 4 in ELEMENTS
    }


@pytest.mark.parametrize("make", POLICIES.values(), ids=POLICIES)
def test_saves_what_jax_saves(make, capsys, disk):
    expected = saved_by_jax(make(jax.checkpoint_policies), capsys)
    assert bool(expected) == (make(policies) != policies.nothing_saveable)
    assert saved_by_lowtide(make(policies), disk) == expected


def test_no_policy_saves_only_the_inputs(capsys, disk):
    assert saved_by_lowtide(None, disk) == saved_by_jax(None, capsys) == set()
