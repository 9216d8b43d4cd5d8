import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lowtide.torch

MIB = 2**20


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), dropout
        self.qkv_proj = nn.Linear(width, 3 * width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv_proj(self.norm(x)).unsqueeze(1).chunk(3, -1)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout).squeeze(1)
        return x + self.fc2(nn.functional.gelu(self.fc1(x)))


def make_model(width=64, dropout=0.0):
    return nn.Sequential(*[Block(width, dropout) for _ in range(3)])


def make_batch(size):
    return torch.randn(size, 128, 64)


def loss(model, batch):
    return model(batch).square().mean()


def estimate(make=make_model, batch=make_batch, loss=loss, **options):
    return lowtide.torch.estimate(make, batch, loss, **options)


def tensor_bytes(result, preset="none"):
    return result.presets[preset].peak_bytes - result.parts["other"]


class RealPeak(TorchDispatchMode):
    """Counts the storages of a real step."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.alive.update(t.untyped_storage() for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.fixture(scope="module")
def on_gpu():
    return estimate(size=16, device="a100", budget="128MiB")


@pytest.mark.parametrize("optimizer", [None, torch.optim.AdamW])
def test_the_tensors_are_those_of_a_real_step(optimizer):
    model, batch = make_model(), make_batch(2)
    update = optimizer and optimizer(model.parameters())
    with RealPeak() as real:
        for _ in range(2):
            loss(model, batch).backward()
            if update:
                update.step()
                update.zero_grad()
    result = estimate(size=2, optimizer=optimizer)
    assert tensor_bytes(result) == pytest.approx(real.peak, rel=0.02)
    assert sum(result.parts.values()) == result.plain.peak_bytes
    assert result.largest_batch is result.plain.fits is None


def test_presets_trade_memory_for_time(on_gpu):
    ways = [on_gpu.presets[name] for name in ("full", "minimal", "minimal_with_context", "none")]
    assert [way.peak_bytes for way in ways] == sorted(way.peak_bytes for way in ways)
    assert 1.4 > ways[0].slowdown > ways[1].slowdown > ways[2].slowdown > ways[3].slowdown == 1
    assert on_gpu.presets["minimal_offloaded"].offloaded_bytes == 3 * 16 * 128 * (3 + 4) * 64 * 4
    assert on_gpu.largest_batch >= ways[0].largest_batch > on_gpu.plain.largest_batch


def test_the_largest_batch_fits_and_the_next_does_not(on_gpu):
    size = on_gpu.presets["full"].largest_batch
    assert [estimate(size=n, device="a100", budget="128MiB").presets["full"].fits for n in (size, size + 1)] == [
        True,
        False,
    ]


def test_a_model_of_terabytes_is_never_allocated():
    result = estimate(
        lambda: make_model(2**18).cuda(), lambda n: torch.randn(n, 1, 2**18, device="cuda"), device="h100"
    )
    assert result.parts["parameter"] > 8 * 2**40
    assert (result.planner.fits, result.largest_batch) == (False, 0)


def test_a_gpu_fuses_attention_with_dropout_and_autocasts():
    def in_bfloat16(model, batch):
        with torch.autocast("cuda", torch.bfloat16):
            return loss(model, batch)

    cpu, gpu = (tensor_bytes(estimate(lambda: make_model(dropout=0.1), device=device)) for device in ("cpu", "t4"))
    assert cpu > 1.3 * gpu
    assert tensor_bytes(estimate(loss=in_bfloat16, device="t4")) < 0.8 * gpu


def test_an_existing_model_and_the_generator_are_left_alone():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(128)).eval()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    estimate(lambda: model, optimizer=torch.optim.SGD)
    assert all(map(torch.equal, model.state_dict().values(), before.values()))
    assert (model[0].weight.grad, model.training) == (None, False)
    assert torch.equal(torch.get_rng_state(), generator)


def test_what_depends_on_data_is_marked_unknown():
    def masked(model, batch):
        y = model(batch)
        assert batch.abs().sum() > 0  # The batch itself is known.
        return y[y > 0].sum() if not y.isnan().any() else y.sum()

    unknown = " ".join(estimate(lambda: nn.Linear(4, 4), lambda n: torch.randn(n, 4), masked).unknown)
    assert "aten::index depends on data" in unknown
    assert "1, or False" in unknown
    assert "no repeated blocks" in unknown


def test_a_batch_that_ignores_its_size_has_no_largest():
    result = estimate(batch=lambda size: make_batch(2), budget="100GiB")
    assert result.largest_batch is None
    assert "The largest batch" in str(result)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "at least 1"),
        ({"device": "a1000"}, ValueError, '"a100"'),
        ({"budget": "6 gigs"}, ValueError, "not a size"),
        ({"optimizer": "adam"}, TypeError, "torch.optim.AdamW"),
        ({"make": nn.Linear(1, 1)}, TypeError, "function that makes"),
        ({"loss": lambda model, batch: model(batch)}, ValueError, "scalar"),
        ({"make": lambda: make_model().requires_grad_(False)}, ValueError, "no parameter"),
    ],
)
def test_mistakes_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        estimate(**options)
