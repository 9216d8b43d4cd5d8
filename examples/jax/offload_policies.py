"""Shows the residuals that each offload policy sends to the host. They print as `f32<host>[...]`.

A GPU or a TPU moves them. A CPU cannot, so there lowtide recomputes them, and warns that it does.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import print_saved_residuals

from lowtide import policies
from lowtide.jax import checkpoint, checkpoint_name

POLICIES = {
    "offload_dot_with_no_batch_dims": policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    "save_and_offload_only_these_names": policies.save_and_offload_only_these_names(
        names_which_can_be_saved=["query_proj"],
        names_which_can_be_offloaded=["mlpwi"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
    "qkv_proj_offloaded": "qkv_proj_offloaded",
    "minimal_offloaded": "minimal_offloaded",
    "custom": policies.custom(decoder_layer_input="offload"),
}


def layer(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    x = checkpoint_name(x, "decoder_layer_input")
    query = checkpoint_name(x @ weights["query"], "query_proj")
    hidden = checkpoint_name(jnp.sin(query) @ weights["up"], "mlpwi")
    return jnp.sin(hidden) @ weights["down"]


ARGS = {"query": jnp.ones((8, 16)), "up": jnp.ones((16, 32)), "down": jnp.ones((32, 8))}, jnp.ones((64, 8))


def show(name: str) -> None:
    print(f"{name}:")
    print_saved_residuals(checkpoint(layer, policy=POLICIES[name]), *ARGS)


if __name__ == "__main__":
    for name in POLICIES:
        show(name)
