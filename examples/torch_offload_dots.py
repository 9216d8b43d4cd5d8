"""Offloads the outputs of linear layers, and recomputes the rest: python torch_offload_dots.py FOLDER_ON_A_DISK"""

import sys

import torch

import lowtide.torch
from lowtide import policies

model = torch.nn.Sequential(
    *[torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)) for _ in range(4)]
)
policy = policies.offload_dot_with_no_batch_dims("device", "pinned_host")
# On a GPU the tensors go to pinned host memory, and no folder is needed.
budget = lowtide.torch.attach(model, policy=policy, offload_dir=sys.argv[1])

model(torch.randn(512, 256)).square().mean().backward()
print(budget.report())
budget.remove()
