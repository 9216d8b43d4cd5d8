"""oneDNN's own log tells whether a step has compiled kernels again."""

import os
import subprocess
import sys

import pytest
import torch

PROGRAM = """
import torch, lowtide.torch
model = torch.nn.Sequential(*(torch.nn.Conv2d(n, n + 1, 3, padding=1) for n in range(16, 64)))
budget = lowtide.torch.attach(model, "64GiB")
for _ in range(2):
    print("next step", flush=True)
    model(torch.randn(2, 16, 8, 8)).sum().backward()
"""


def kernels_compiled_per_step(**settings):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    environment |= {"ONEDNN_VERBOSE": "profile_create", **settings}
    log = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    return [step.count("cache_miss") for step in log.split("next step")[1:]]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
class TestKernelCaches:
    def test_many_convolutions_are_compiled_once(self):
        first, second = kernels_compiled_per_step()
        assert first > 128
        assert second == 0

    def test_a_capacity_that_the_user_has_set_stays(self):
        _, second = kernels_compiled_per_step(ONEDNN_PRIMITIVE_CACHE_CAPACITY="16")
        assert second > 128
