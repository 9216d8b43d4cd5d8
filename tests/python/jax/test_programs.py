"""Every kind of thing that a jaxpr can hold, under a budget that makes lowtide rewrite it."""

import functools
import random

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import ad, mlir

import lowtide.jax
from python.jax.support import (
    assert_same,
    batch,
    check_loss,
    check_step,
    compile_,
    layer,
    normal,
    scanned,
    share_of,
    smallest,
    unrolled,
    weights,
)


@jax.custom_vjp
def clipped(h):
    return jnp.sin(h)


clipped.defvjp(lambda h: (jnp.sin(h), h), lambda h, grad: (jnp.clip(grad * h, -1e-4, 1e-4),))


def mixed_layer(x, w):
    return jax.jit(layer, static_argnums=2)(x, w, lambda h: jax.nn.relu(clipped(h)) + jax.vmap(jnp.cumsum)(h) / 64)


def branching_layer(x, w):
    return lax.cond(w["up"][0, 0] > 0, layer, functools.partial(layer, activation=jnp.sin), x, w)


@pytest.mark.parametrize("model", [pytest.param(unrolled, marks=pytest.mark.slow), scanned])
@pytest.mark.parametrize("block", [mixed_layer, pytest.param(branching_layer, marks=pytest.mark.slow)])
def test_custom_rules_nested_jit_vmap_and_cond(model, block):
    assert check_loss(model(block), weights(), batch()).recomputed_bytes > 0


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_a_model_inside_a_cond(sign):
    def loss(w, x, sign):
        return lax.cond(sign > 0, scanned(), lambda w, x: jnp.sum(layer(x, jax.tree.map(lambda a: a[0], w))), w, x)

    check_loss(loss, weights(), batch(), sign)


@pytest.mark.slow
def test_dropout_draws_the_same_masks_again():
    def loss(w, x, key):
        def block(carry, w):
            key, own = jax.random.split(carry[1])
            return (layer(carry[0], w, lambda h: jnp.tanh(h) * jax.random.bernoulli(own, 0.8, h.shape)), key), None

        return jnp.mean(lax.scan(block, (x, key), w)[0][0] ** 2)

    check_loss(loss, weights(12), batch(), jax.random.key(3))


@pytest.mark.parametrize("model", [pytest.param(unrolled, marks=pytest.mark.slow), scanned])
def test_effects_happen_once_and_in_order(model):
    seen = []

    def noisy(x, w):
        jax.debug.callback(lambda value: seen.append(float(value)), w["up"][0, 0], ordered=True)
        return layer(x, w)

    step = jax.value_and_grad(model(noisy))
    smallest(step, weights(), batch())(weights(), batch())
    jax.effects_barrier()
    assert seen == weights()["up"][:, 0, 0].tolist()


@pytest.mark.slow
def test_a_mutable_reference_is_updated_once():
    def step(w, x, count):
        def counting(x, w):
            count[...] += 1
            return layer(x, w) * lax.stop_gradient(count[...]) / 6

        return jax.grad(unrolled(counting))(w, x)

    counts = jax.new_ref(jnp.zeros(())), jax.new_ref(jnp.zeros(()))
    budget = share_of(compile_(step, weights(), batch(), counts[0]), 0.7)
    assert_same(
        lowtide.jax.jit(step, budget=budget)(weights(), batch(), counts[0]),
        jax.jit(step)(weights(), batch(), counts[1]),
    )
    assert counts[0][...] == 6


@pytest.mark.slow
def test_an_unknown_primitive_is_kept_whole_and_named():
    halve = jax.extend.core.Primitive("halve")
    halve.def_abstract_eval(lambda x: x)
    mlir.register_lowering(halve, mlir.lower_fun(lambda x: x / 2, multiple_results=False))
    ad.deflinear2(halve, lambda grad, _: [grad / 2])
    step = jax.value_and_grad(unrolled(lambda x, w: layer(halve.bind(x), w)))
    report = check_step(step, weights(), batch())
    assert any("halve" in note and "kept whole" in note for note in report.notes)
    runs = [report._graph.ops[step.id].name for step in report._plan.steps]
    assert runs.count("halve") == 6


@pytest.mark.parametrize("loop", ["scan", "while"])
@pytest.mark.slow
def test_gradients_that_are_accumulated_in_a_loop(loop):
    def step(w, xs, count):
        def add(at, total):
            return jax.tree.map(jnp.add, total, jax.grad(unrolled())(w, xs[at]))

        return lax.fori_loop(0, 2 if loop == "scan" else count, add, jax.tree.map(jnp.zeros_like, w))

    check_step(step, weights(), jnp.stack([batch(), -batch()]), 2)


def random_program(seed):
    """A loss of `(w, x)` in which later blocks read earlier ones at random."""
    choose = random.Random(seed)
    constant = np.linspace(0, 1, 8, dtype=np.float32)

    def block(depth):
        kinds = ["layer", "mixed", "norm", "split", "gather", "cast"]
        kind = choose.choice(kinds + ["scan", "scan", "cond", "checkpoint", "jit"] * (depth < 2))
        at, length, reverse = choose.randrange(6), choose.randrange(1, 6), choose.random() < 0.5
        first, second = (block(depth + 1), block(depth + 1)) if kind not in kinds else (None, None)

        def own(w):
            return jax.tree.map(lambda stack: stack[at], w)

        def scan(w, x, y):
            def trip(x, scale):
                x = jnp.tanh(first(w, x, y) * scale)
                return x, x.mean(0)

            x, rows = lax.scan(trip, x, w["up"][:length, 0, 0], reverse=reverse)
            return x + rows.sum(0)

        return {
            "layer": lambda w, x, y: layer(x, own(w)) + y * constant,
            "mixed": lambda w, x, y: mixed_layer(x, own(w)),
            "norm": lambda w, x, y: layer(jax.nn.standardize(x + y, epsilon=0.1), own(w), jax.nn.softmax),
            "split": lambda w, x, y: jnp.concatenate(jnp.split(layer(x * jnp.cos(y), own(w)), 2)[::-1]),
            "gather": lambda w, x, y: layer(x[(7 * jnp.arange(len(x))) % len(x)], own(w), jax.nn.gelu),
            "cast": lambda w, x, y: layer(x, own(w)) + (jnp.arange(8) > at).astype(x.dtype) * y,
            "scan": scan,
            "cond": lambda w, x, y: lax.cond(w["down"][at, 0, 0] > 0, first, second, w, x, y),
            "checkpoint": jax.checkpoint(lambda w, x, y: second(w, first(w, x, y), x)),
            "jit": jax.jit(lambda w, x, y: first(w, y, x) + second(w, x, y)),
        }[kind]

    blocks = [(block(0), choose.randrange(at + 1)) for at in range(4)]

    def loss(w, x):
        values = [x]
        for function, earlier in blocks:
            values.append(function(w, values[-1], values[earlier]))
        return jnp.mean(values[-1] ** 2)

    return loss


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_programs_at_their_floor(seed):
    step, args = jax.value_and_grad(random_program(seed), (0, 1)), (weights(), normal(64, 8, seed=seed))
    assert_same(smallest(step, *args)(*args), jax.jit(step)(*args))
