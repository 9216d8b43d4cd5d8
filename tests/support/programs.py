"""Seeded random programs, full of what makes recomputation go wrong, run plainly and under lowtide."""

import contextlib
import random
import warnings

import torch
import torch.nn.functional as F

import lowtide
import lowtide.torch
from lowtide import policies
from lowtide.torch._runtime import runtime
from support import memory
from support.training import AMPLE, forced_eviction


class RawScale(torch.autograd.Function):
    """Writes its result through NumPy, where no op is seen."""

    @staticmethod
    def forward(ctx, x):
        result = x.float() + 1
        result.numpy()[...] *= 0.5
        ctx.save_for_backward(result)
        return result.to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].tanh().to(gradient.dtype)


def write_part(x, y):
    result = x * 0.5
    result[:, ::2] += y[:, 1::2]
    result[0].zero_()
    return result


def reuse_buffer(x, state):
    result = x + state.buffer
    state.buffer.mul_(0.5).add_(1)
    return result


def write_data(x):
    hidden = x + 1
    result = hidden + x
    hidden.data.mul_(3)
    return result.sin() * hidden


def write_numpy(x, state):
    result = x + state.foreign
    state.array += 0.25
    return result


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().add_(1).reciprocal_()
    return x * scale


def under_autocast(x, state):
    with torch.autocast("cpu", torch.bfloat16):
        return F.silu(x @ state.weight).float()


def attend(x, y, dropout):
    return F.scaled_dot_product_attention(x[None, None], y[None, None], x[None, None], dropout_p=dropout)[0, 0]


# Each takes two square matrices and the program's state, and gives another.
STEPS = [
    lambda x, y, s: x.sin(),
    lambda x, y, s: x.tanh() * y,
    lambda x, y, s: F.gelu(x) - y * 0.5,
    lambda x, y, s: x.sigmoid() / (y.square() + 1),
    lambda x, y, s: (x @ s.weight).tanh(),
    lambda x, y, s: F.linear(x, s.weight, s.bias),
    lambda x, y, s: torch.bmm(x[None], y[None].softmax(-1))[0],
    lambda x, y, s: F.layer_norm(x, x.shape[1:], s.bias + 1),
    lambda x, y, s: F.batch_norm(x, s.mean, s.variance, None, s.bias, True),
    lambda x, y, s: F.batch_norm(x, s.mean.clone(), s.variance.clone()),
    lambda x, y, s: x.t(),
    lambda x, y, s: x[:1].expand_as(x),
    lambda x, y, s: x.reshape(-1).flip(0).view_as(x),
    lambda x, y, s: torch.cat([x[1:], y[:1]]),
    lambda x, y, s: torch.cat(x.unsafe_chunk(2, 1)[::-1], 1).cos(),
    lambda x, y, s: (x + y).relu_(),
    lambda x, y, s: (x * 2).t().mul_(y).clamp_(-2, 2),
    lambda x, y, s: (lambda z: z.add_(z))(x.cos()),
    lambda x, y, s: torch.zeros(x.shape).add_(x).copy_(y * x),
    lambda x, y, s: write_part(x, y),
    lambda x, y, s: reuse_buffer(x, s),
    lambda x, y, s: write_data(x),
    lambda x, y, s: write_numpy(x, s),
    lambda x, y, s: F.dropout(x, 0.3),
    lambda x, y, s: torch.native_dropout(x, 0.2, True)[0],
    lambda x, y, s: x * torch.rand_like(x) + torch.randn(x.shape),
    lambda x, y, s: x * torch.empty_like(x).uniform_(generator=s.generator),
    lambda x, y, s: F.rrelu(x, training=True),
    lambda x, y, s: x.exp().clamp(max=3) if x.sum() > y.sum() else y.cos(),
    lambda x, y, s: torch.where(x > 0, x, y).masked_fill(y > 1, 0.5),
    lambda x, y, s: x.cumsum(0).tanh() * x.sort(1).values,
    lambda x, y, s: x[torch.randperm(len(x))].sin(),
    lambda x, y, s: x * x.sum(0, keepdim=True).tanh() + x.max(1).values,
    lambda x, y, s: (x.double() * 0.1).sin().float(),
    lambda x, y, s: RawScale.apply(x),
    lambda x, y, s: without_gradient(x),
    lambda x, y, s: under_autocast(x, s),
    lambda x, y, s: attend(x, y, 0.0),
    lambda x, y, s: attend(x, y, 0.1),
    lambda x, y, s: F.conv2d(x[None, None], s.weight[None, None, :3, :3], padding=1)[0, 0],
    lambda x, y, s: lowtide.torch.checkpoint_name(x * y, "a"),
    lambda x, y, s: lowtide.torch.checkpoint_name(x @ s.weight, "b").sin(),
]

POLICIES = [
    None,
    policies.dots_saveable,
    policies.everything_saveable,
    policies.save_only_these_names("a"),
    policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    {"a": "offload", "b": "device"},
    lambda tensor: ("device", "offload", "remat", None)[len(tensor.op) % 4],
]


class State:
    def __init__(self, size):
        self.weight = (torch.randn(size, size) / size**0.5).requires_grad_()
        self.bias = torch.randn(size).requires_grad_()
        self.input = torch.randn(size, size)
        self.buffer = torch.randn(size, size)
        self.array = torch.randn(size, size).numpy().copy()
        self.foreign = torch.from_numpy(self.array)
        self.mean, self.variance = torch.zeros(size), torch.ones(size)
        self.generator = torch.Generator().manual_seed(5)


def make_body(draw, length, depth=0):
    """A list of (step or inner body, operands by age, policy)."""
    body = []
    for _ in range(length):
        inner = depth < 2 and draw.random() < 0.12
        step = make_body(draw, draw.randint(1, 6), depth + 1) if inner else draw.choice(STEPS)
        body.append((step, draw.choice((1, 1, 1, 2)), draw.randint(1, 4), draw.choice(POLICIES)))
    return body


def run_body(body, x, y, state, disk):
    """Without `disk` it runs plainly."""
    recent = [x, y, y, x]
    for step, first, second, policy in body:
        if callable(step):
            result = step(recent[-first], recent[-second], state)
        else:

            def inner(x, y, step=step):
                return run_body(step, x, y, state, disk)

            wrapped = lowtide.torch.checkpoint(inner, policy=policy, offload_dir=disk) if disk else inner
            result = wrapped(recent[-first], y=recent[-second])
        recent = [*recent[1:], result]
    return recent[-1] + recent[-2]


def differentiate(loss, state, manner):
    state.input.mul_(0.9)  # Plain autograd allows this, as nothing has saved the input.
    if manner == "twice":
        loss.backward(retain_graph=True)
    if manner == "second order":
        (gradient,) = torch.autograd.grad(loss, state.weight, create_graph=True)
        loss = loss + gradient.square().mean()
    loss.backward()


def outcome(seed, size, steps, disk=None, budget=None):
    """All that a run changes, or the error that it ends with."""
    draw = random.Random(seed)
    body = make_body(draw, draw.randint(3, 24))
    manner = draw.choice(("once", "once", "once", "twice", "second order"))
    torch.manual_seed(seed)
    state = State(size)
    losses = []
    for _ in range(steps):
        with budget.step() if budget else contextlib.nullcontext():
            loss = run_body(body, state.input + state.bias, state.weight.sin(), state, disk).tanh().mean()
            try:
                differentiate(loss + state.weight.mean(), state, manner)
            except lowtide.BudgetError:
                raise
            except (RuntimeError, NotImplementedError) as error:
                if "modified by an inplace" in str(error) or "not implemented" in str(error):
                    return type(error).__name__
                raise
        losses.append(loss.detach())
        if budget:
            runtime().await_plan()
    tensors = (*losses, state.weight.grad, state.bias.grad, state.buffer, state.foreign, state.mean, state.variance)
    tensors += (state.generator.get_state(), torch.get_rng_state())
    return [tensor if tensor is None else tensor.detach().numpy().tobytes() for tensor in tensors]


def check(seed, disk):
    """Fails unless lowtide's run is plain's, bit for bit. Returns the bytes evicted, where a report gives them.

    One program in forty has tensors large enough for a real budget and its plans; the others have eviction forced.
    """
    draw = random.Random(-seed)
    real = seed % 40 == 0
    size, steps = (256, 3) if real else (draw.choice((4, 8)), draw.randint(1, 2))
    expected = outcome(seed, size, steps)
    limit = memory.settle() + draw.randint(9, 16) * memory.MIB if real else AMPLE
    budget = lowtide.torch.Budget(limit, offload_dir=draw.choice((None, disk))) if real or draw.random() < 0.8 else None
    runtime().set_planning(real)
    try:
        with forced_eviction(0 if real else draw.choice((0, 0.1, 0.5, 1)), seed), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*polic")
            actual = outcome(seed, size, steps, disk, budget)
        assert actual == expected, f"program {seed} differs from its plain run"
        assert not real or memory.peak() <= limit, f"program {seed} has crossed its budget"
        return budget.report().recomputed_bytes + budget.report().offloaded_bytes if budget else 0
    except lowtide.BudgetError:
        assert real
        return 0
    finally:
        runtime().set_planning(True)
        if budget:
            budget.remove()
