"""Trains an Equinox model with Optax inside a budget. The model has no annotations."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import lowtide.jax

optimizer = optax.adam(1e-3)
initial, static = eqx.partition(eqx.nn.MLP(4, 4, 64, 8, jax.nn.gelu, key=jax.random.key(0)), eqx.is_array)


def loss_of(params: eqx.Module, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((jax.vmap(eqx.combine(params, static))(x) - y) ** 2)


def train_step(params: eqx.Module, state: optax.OptState, x: jax.Array, y: jax.Array):
    loss, grads = jax.value_and_grad(loss_of)(params, x, y)
    updates, state = optimizer.update(grads, state)
    return eqx.apply_updates(params, updates), state, loss


def train(step, steps: int = 5) -> list[float]:
    params = jax.tree.map(jnp.copy, initial)
    state = optimizer.init(params)
    x = jax.random.normal(jax.random.key(1), (4096, 4))
    losses = []
    for _ in range(steps):
        params, state, loss = step(params, state, x, jnp.sin(x))
        losses.append(float(loss))
    return losses


step = lowtide.jax.jit(train_step, budget="10MiB", donate_argnums=(0, 1))

if __name__ == "__main__":
    print("losses:", train(step))
    print(step.report())
