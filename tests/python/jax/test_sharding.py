"""JAX fixes its devices when it starts, so these tests run in a process of their own."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lowtide.jax
from python.jax.support import assert_same, batch, compile_, layer, normal, scanned, share_of, size, unrolled, weights

DEVICES = "--xla_force_host_platform_device_count=4"
LAYOUTS = {
    "data": ({"up": P(), "down": P()}, P("x")),
    "tensor": ({"up": P(None, None, "x"), "down": P(None, "x")}, P()),
    "fully": ({"up": P(None, "x"), "down": P(None, "x")}, P("x")),
}


def placed(layout, kind=AxisType.Auto):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), LAYOUTS[layout])
    return mesh, jax.device_put((weights(), batch(1024)), shardings)


def communicated(compiled):
    """Elements that collectives give. XLA may merge several into one, so their number says nothing."""
    pattern = r"= (.*) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(pattern, compiled.as_text())))
    return sum(int(jnp.prod(jnp.array([int(n) for n in shape.split(",") if n], int))) for shape in shapes)


def check(step, args, share=0.7):
    plain = compile_(step, *args)
    budgeted = lowtide.jax.jit(step, budget=share_of(plain, share))
    compiled = budgeted.lower(*args).compile()
    assert size(compiled) <= share_of(plain, share)
    assert 0 < communicated(compiled) <= communicated(plain)
    assert_same(budgeted(*args), plain(*args))
    assert compiled.output_shardings == plain.output_shardings


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_four_devices(marks):
    options = ["-q", "-x", "-k", "TestSharded", "-m", marks, "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", __file__, *options]
    run = subprocess.run(command, env=os.environ | {"XLA_FLAGS": DEVICES}, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr


class TestSharded:
    __test__ = os.environ.get("XLA_FLAGS") == DEVICES

    @pytest.mark.parametrize(
        ("layout", "model"),
        [
            pytest.param("tensor", unrolled, marks=pytest.mark.slow),
            pytest.param("fully", scanned, marks=pytest.mark.slow),
            pytest.param("data", unrolled, marks=pytest.mark.slow),
            pytest.param("data", scanned, marks=pytest.mark.slow),
            ("tensor", scanned),
            pytest.param("fully", unrolled, marks=pytest.mark.slow),
        ],
    )
    def test_automatic_sharding(self, layout, model):
        check(jax.value_and_grad(model()), placed(layout)[1])

    @pytest.mark.slow
    def test_explicit_sharding(self):
        mesh, args = placed("data", AxisType.Explicit)
        with jax.set_mesh(mesh):
            check(jax.value_and_grad(scanned()), args)

    @pytest.mark.parametrize("model", [unrolled, scanned])
    @pytest.mark.slow
    def test_a_shard_map_inside_the_loss(self, model):
        mesh, args = placed("tensor")

        def block(x, w):
            return x + jax.lax.psum(layer(x, w) - x, "x")

        check(
            jax.value_and_grad(jax.shard_map(model(block), mesh=mesh, in_specs=LAYOUTS["tensor"], out_specs=P())), args
        )

    @pytest.mark.slow
    def test_a_gradient_inside_a_shard_map(self):
        mesh, args = placed("data")

        def step(make):
            local = make(lambda w, x: jax.lax.pmean(unrolled()(w, x), "x"))
            return jax.shard_map(local, mesh=mesh, in_specs=LAYOUTS["data"], out_specs=P())

        check(step(jax.value_and_grad), args)
        plain = compile_(step(jax.value_and_grad), *args)
        inner = compile_(step(lambda loss: lowtide.jax.value_and_grad(loss, budget=share_of(plain, 0.5))), *args)
        assert size(inner) < share_of(plain, 0.7)
        assert_same(inner(*args), plain(*args))

    @pytest.mark.slow
    def test_value_and_grad_alone_budgets_each_device(self):
        args = placed("data")[1]
        plain = compile_(jax.value_and_grad(unrolled()), *args)
        budgeted = lowtide.jax.value_and_grad(unrolled(), budget=share_of(plain, 0.6))
        assert_same(budgeted(*args), plain(*args))
        assert any("for one device" in note for note in budgeted.report().notes)

    def test_the_split_loss_in_a_shard_map_sums_each_gradient_once(self):
        def local(hidden, weight, bias, labels):
            loss = lowtide.jax.linear_cross_entropy(hidden, weight, labels, bias=bias, slice_tokens=3)
            return jax.lax.pmean(loss, "x")

        def plain(hidden, weight, bias, labels):
            return -jnp.take_along_axis(jax.nn.log_softmax(hidden @ weight.T + bias), labels[:, None], 1).mean()

        sharded = jax.shard_map(local, mesh=placed("data")[0], in_specs=(P("x"), P(), P(), P("x")), out_specs=P())
        args = normal(16, 8), normal(20, 8, seed=1), normal(20, seed=2), jnp.arange(16)
        assert_same(*(jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*args) for loss in (sharded, plain)))
