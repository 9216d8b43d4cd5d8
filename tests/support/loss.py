"""What the tests of the split loss share."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lowtide.torch


@contextlib.contextmanager
def split(model):
    budget = lowtide.torch.attach(model, "1TiB", split_loss=True)
    try:
        yield model
    finally:
        budget.remove()


def assert_near(found, expected, tolerance=1e-5):
    """Each tensor differs by at most `tolerance` of its largest element."""
    for index, (one, other) in enumerate(zip(found, expected, strict=True)):
        assert (one.shape, one.dtype) == (other.shape, other.dtype), index
        assert (one - other).abs().max() <= tolerance * other.abs().max(), index


class LogitsWatch(TorchDispatchMode):
    """Notes the most rows in any real tensor that an op makes with the vocabulary as its last dimension."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.rows = vocabulary, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in [] if op.is_view else tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta and tensor.shape[-1:] == (self.vocabulary,):
                self.rows = max(self.rows, tensor.numel() // self.vocabulary)
        return result
