"""The models of the JAX benchmarks. None has an annotation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

LAYERS, WIDTH, HEADS, HIDDEN = 8, 256, 8, 1024
Function = Callable[..., Any]


def _normal(seed: int, *shape: int, scale: float = 1) -> jax.Array:
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape, np.float32))


def encoder_layer(x: jax.Array, w: dict[str, jax.Array]) -> jax.Array:
    normed = jax.nn.standardize(x)
    q, k, v = ((normed @ w[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / (WIDTH // HEADS) ** 0.5
    x += jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ w["o"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"]


def j8_arguments() -> tuple[dict[str, jax.Array], jax.Array]:
    shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    weights = {name: _normal(at, LAYERS, *shape, scale=0.03) for at, (name, shape) in enumerate(shapes.items())}
    return weights, _normal(9, 4, 512, WIDTH)


def j8_loss(*, scanned: bool, layer: Function = encoder_layer) -> Function:
    def loss(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        if scanned:
            x, _ = jax.lax.scan(lambda x, w: (layer(x, w), None), x, weights)
        else:
            for at in range(LAYERS):
                x = layer(x, {name: stack[at] for name, stack in weights.items()})
        return jnp.mean(x**2)

    return loss


ADAM = optax.adam(1e-4)


def adam_step(loss: Function) -> Function:
    def step(weights: Any, state: Any, x: jax.Array) -> Any:
        updates, state = ADAM.update(jax.grad(loss)(weights, x), state)
        return optax.apply_updates(weights, updates), state

    return step


def recurrent_arguments() -> tuple[dict[str, jax.Array], jax.Array]:
    return {"state": _normal(0, 128, 128, scale=0.08), "input": _normal(1, 4, 128)}, _normal(2, 10_000, 32, 4)


def recurrent_loss(weights: dict[str, jax.Array], xs: jax.Array) -> jax.Array:
    def cell(state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.tanh(state @ weights["state"] + x @ weights["input"])
        return state, jnp.mean(state**2)

    return jax.lax.scan(cell, jnp.zeros((32, 128)), xs)[1].mean()
