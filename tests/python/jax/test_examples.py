import functools
import pathlib
import re
import runpy

import jax
import pytest


@functools.cache
def example(name):
    return runpy.run_path(str(pathlib.Path(__file__).parents[3] / "examples" / "jax" / f"{name}.py"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flax_nnx", "equinox_mlp"])
def test_training_gives_the_losses_of_plain_jit(name):
    pytest.importorskip(name.partition("_")[0])
    train, step = example(name)["train"], example(name)["step"]
    losses = train(step)
    assert losses == pytest.approx(train(jax.jit(example(name)["train_step"])), rel=1e-4)
    assert losses[-1] < losses[0]
    assert step.report().recomputed_bytes > 0 and step.report().peak_bytes <= step.report().budget_bytes


@pytest.mark.filterwarnings("ignore:XLA's CPU backend")
@pytest.mark.parametrize(
    ("policy", "widths"),
    [
        ("offload_dot_with_no_batch_dims", [16, 32]),
        ("save_and_offload_only_these_names", [32]),
        ("qkv_proj_offloaded", [16]),
        ("minimal_offloaded", [16, 32]),
        ("custom", [8]),
    ],
)
def test_the_residuals_that_go_to_the_host(policy, widths, capsys):
    example("offload_policies")["show"](policy)
    assert sorted(map(int, re.findall(r"f32<host>\[64,(\d+)\]", capsys.readouterr().out))) == widths
