"""Trains a Flax NNX model with Optax inside a budget. The model has no annotations."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import lowtide.jax


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.up = nnx.Linear(16, 128, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.down = nnx.Linear(128, 16, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.down(self.dropout(nnx.gelu(self.up(self.norm(x)))))


def make_state() -> tuple[nnx.GraphDef, nnx.State]:
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(Block(rngs) for _ in range(4)))
    return nnx.split((model, nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)))


def train_step(graph: nnx.GraphDef, state: nnx.State, x: jax.Array, y: jax.Array) -> tuple[nnx.State, jax.Array]:
    model, optimizer = nnx.merge(graph, state)
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, grads)
    return nnx.state((model, optimizer)), loss


def train(step, steps: int = 5) -> list[float]:
    graph, state = make_state()
    x = jax.random.normal(jax.random.key(1), (2048, 16))
    losses = []
    for _ in range(steps):
        state, loss = step(graph, state, x, jnp.sin(x))
        losses.append(float(loss))
    return losses


step = lowtide.jax.jit(train_step, budget="9MiB", donate_argnums=1)

if __name__ == "__main__":
    print("losses:", train(step))
    print(step.report())
