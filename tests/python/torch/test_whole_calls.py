"""Blocks whose kernels cannot be replayed one by one are run again as a whole."""

import ctypes
import random

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from support import memory, models
from support.memory import MIB
from support.training import AMPLE, assert_same, attached, forced_eviction, train


def by_pointer(tensor):
    return torch.frombuffer((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), dtype=tensor.dtype)


class QuantisedMatmul(torch.autograd.Function):
    """Reads and writes through raw pointers, as a library's own kernel does."""

    @staticmethod
    def forward(ctx, x, codes):
        ctx.codes = codes
        x = x.contiguous()
        result = torch.empty(len(x), codes.shape[1])
        weight = by_pointer(codes).view(codes.shape) / 1024
        torch.mm(by_pointer(x).view(x.shape), weight, out=by_pointer(result).view(result.shape))
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ (ctx.codes / 1024).t(), None


class QuantisedLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("codes", torch.randint(-128, 128, (inputs, outputs), dtype=torch.int8))

    def forward(self, x):
        return QuantisedMatmul.apply(x, self.codes)


class QuantisedBlock(models.Block):
    def __init__(self, width):
        super().__init__(width)
        self.up = QuantisedLinear(width, 4 * width)
        self.down = QuantisedLinear(4 * width, width)


class StatefulBlock(QuantisedBlock):
    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("total", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.level.add_(0.1)
        self.total = self.total + self.calls
        return super().forward(x + self.level + self.total / 10 + random.random())


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        return x


def compiled():
    model, loss = models.mlp(rows=8192)
    return nn.Sequential(*(torch.compile(block) for block in model)), loss


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: models.mlp(rows=8192, block=QuantisedBlock), id="quantised"),
        pytest.param(compiled, id="compiled", marks=pytest.mark.slow),
    ],
)
def test_reaches_the_peak_of_stock_checkpointing(make):
    expected = train(*make(), 2)
    model, loss = make()
    train(Checkpointed(*model), loss, 1)  # So that compiling is not counted.
    before = memory.settle()
    train(Checkpointed(*model), loss, 2)
    growth = memory.peak() - before

    model, loss = make()
    limit = memory.settle() + min(growth, 100 * MIB)
    with attached(model, limit) as budget:
        actual = train(model, loss, 2)
        assert budget.report().recomputed_bytes > 50 * MIB
    assert memory.peak() <= limit
    assert_same(actual, expected)


@pytest.mark.parametrize("policy", [None, "full"])
def test_running_a_block_again_has_no_side_effects(policy):
    def run(model, loss):
        random.seed(0)
        return train(model, loss) | {"more": torch.tensor([random.random(), model[0].calls])}

    expected = run(*models.mlp(rows=16, width=8, layers=3, block=StatefulBlock))
    model, loss = models.mlp(rows=16, width=8, layers=3, block=StatefulBlock)
    with attached(model, AMPLE, policy=policy) as budget, forced_eviction():
        assert_same(run(model, loss), expected)
        report = budget.report()
    assert report.recomputed_bytes > 3 * report.kept_bytes


def test_a_block_that_does_not_repeat_itself_is_an_error():
    noise = iter(range(100))

    class Erratic(QuantisedBlock):
        def forward(self, x):
            return super().forward(x * next(noise))

    model, loss = models.mlp(rows=16, width=8, layers=2, block=Erratic)
    with attached(model, policy="full"), pytest.raises(RuntimeError, match="got other values"):
        loss(model, 0).backward()


def test_a_block_that_changes_its_arguments_is_not_run_again():
    class Appending(QuantisedBlock):
        def forward(self, x, cache):
            cache.append(x.detach())
            return super().forward(x)

    blocks = nn.ModuleList(Appending(8) for _ in range(2))
    cache = []
    with attached(blocks, policy="full"):
        blocks[1](blocks[0](torch.randn(16, 8), cache), cache).sum().backward()
    assert len(cache) == 2


@pytest.mark.parametrize("whole", [False, True])
def test_models_compiled_after_attach(whole):
    def run(model, loss):
        torch.compiler.reset()
        if whole:
            return train(torch.compile(model, backend="aot_eager"), loss)
        for block in model:
            block.compile(backend="aot_eager")
        return train(model, loss)

    expected = run(*models.mlp(rows=16, width=8, layers=2))
    model, loss = models.mlp(rows=16, width=8, layers=2)
    with attached(model, AMPLE) as budget, forced_eviction():
        assert_same(run(model, loss), expected)
        assert budget.report().steps == 3
        assert whole or budget.report().recomputed_bytes > 0
