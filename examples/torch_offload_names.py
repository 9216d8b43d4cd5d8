"""Keeps one named tensor, offloads another, and recomputes the rest: python torch_offload_names.py FOLDER_ON_A_DISK"""

import sys

import torch

import lowtide.torch
from lowtide import policies
from lowtide.torch import checkpoint, checkpoint_name


def layer(x, up, down):
    wide = checkpoint_name(x @ up, "wide")
    narrow = checkpoint_name(torch.nn.functional.gelu(wide) @ down, "narrow")
    return x + narrow.sin()


policy = policies.save_and_offload_only_these_names(
    names_which_can_be_saved=["narrow"],
    names_which_can_be_offloaded=["wide"],
    offload_src="device",
    offload_dst="pinned_host",
)
layer = checkpoint(layer, policy=policy, offload_dir=sys.argv[1])
weights = [(torch.randn(256, 1024, requires_grad=True), torch.randn(1024, 256, requires_grad=True)) for _ in range(4)]

# `checkpoint` works without a budget. This one is here for its report.
budget = lowtide.torch.Budget("auto")
with budget.step():
    x = torch.randn(512, 256)
    for up, down in weights:
        x = layer(x, up, down)
    x.square().mean().backward()
print(budget.report())
budget.remove()
