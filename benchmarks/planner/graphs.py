"""Generated graphs for the planner's benchmarks, as the dictionaries of graph files."""

import itertools
import math
import random
from typing import Any

GraphFile = dict[str, Any]
MIB = 1 << 20


class Builder:
    def __init__(self) -> None:
        self.values: list[dict[str, Any]] = []
        self.ops: list[dict[str, Any]] = []

    def op(self, name: str, seconds: float, inputs: list[int], *sizes: int, **extra: Any) -> int:
        """Adds an op and returns its first output."""
        first = len(self.values)
        self.values += [{"bytes": size} for size in sizes]
        outputs = list(range(first, len(self.values)))
        self.ops.append({"name": name, "seconds": seconds, "inputs": inputs, "outputs": outputs, **extra})
        return first

    def size(self, value: int) -> int:
        return int(self.values[value]["bytes"])

    def finish(self, **extra: Any) -> GraphFile:
        return {"format": "lowtide-graph", "version": 1, "values": self.values, "ops": self.ops, **extra}


def layered(nodes: int, edges: int, seed: int) -> GraphFile:
    """A random layered graph: most edges join neighbouring layers, and one in seven skips some."""
    rng = random.Random(seed)
    mean_width = 0.65 * math.sqrt(nodes)
    layers = [[0]]
    while (made := layers[-1][-1] + 1) < nodes - 1:
        width = max(2, round(mean_width * rng.uniform(0.25, 1.75)))
        layers.append(list(range(made, min(made + width, nodes - 1))))
    inputs: list[set[int]] = [set() for _ in range(nodes)]
    density = 0.86 * edges / sum(len(a) * len(b) for a, b in itertools.pairwise(layers))
    for earlier, later in zip(layers, [*layers[1:], [nodes - 1]], strict=True):
        for node in later:
            inputs[node] = {other for other in earlier if rng.random() < density} or {rng.choice(earlier)}
        for other in earlier:
            if not any(other in inputs[node] for node in later):
                inputs[rng.choice(later)].add(other)
    for _ in range(edges // 7):
        source = rng.randrange(1, len(layers) - 2)
        inputs[rng.choice(layers[rng.randrange(source + 2, len(layers))])].add(rng.choice(layers[source]))
    order: dict[int, int] = {}
    builder = Builder()
    while len(order) < nodes:
        node = rng.choice([node for node in range(nodes) if node not in order and inputs[node] <= order.keys()])
        size = 10 + int(min(rng.expovariate(1 / 2100), 7500))
        order[node] = builder.op(f"n{node}", rng.randrange(1000), sorted(order[i] for i in inputs[node]), size)
    return builder.finish()


def resnet(blocks: tuple[int, ...] = (3, 4, 6, 3)) -> GraphFile:
    """A bottleneck ResNet's step. Each backward op reads its forward op's inputs and output."""
    builder = Builder()

    def layer(name: str, cost: float, inputs: list[int], size: int) -> int:
        return builder.op(name, cost * size / MIB, inputs, size)

    def conv(x: int, size: int, cost: float, relu: bool = True) -> int:
        x = layer("norm", 1, [layer("conv", cost, [x], size)], size)
        return layer("relu", 0.7, [x], size) if relu else x

    x = layer("pool", 3, [conv(layer("input", 0, [], 147 * MIB), 784 * MIB, 4)], 196 * MIB)
    for stage, count in enumerate(blocks):
        wide, cost = 784 * MIB >> stage, 1.5 * 2**stage
        for block in range(count):
            y = conv(conv(conv(x, wide // 4, 3 * cost), wide // 4, 6 * cost), wide, cost, relu=False)
            skip = conv(x, wide, cost, relu=False) if block == 0 else x
            x = layer("relu", 0.7, [layer("add", 1, [y, skip], wide)], wide)
    layer("loss", 20, [layer("pool", 20, [x], 2 * MIB)], MIB)
    incoming: dict[int, list[int]] = {}
    for node, op in reversed(list(enumerate(builder.ops))):
        inputs = [*op["inputs"], node, *incoming.get(node, [])]
        gradient = builder.op(op["name"] + "_backward", 2 * op["seconds"], inputs, builder.size(node))
        for value in op["inputs"]:
            incoming.setdefault(value, []).append(gradient)
    return builder.finish()


class Transformer(Builder):
    """An encoder's step, recorded as the PyTorch runtime would: 4,096 tokens of width 320, and an unfused GELU."""

    HIDDEN = 5 * MIB

    def __init__(self, eager: bool) -> None:
        super().__init__()
        self.eager = eager
        self.tape: list[tuple[str, float, list[int], int, list[int]]] = []
        self.rng = random.Random(0)

    def forward(self, name: str, ms: float, inputs: list[int], widths: float, saves: str, stats: int = 0) -> int:
        """`saves` has an "i" if the backward op reads the inputs, and an "o" if it reads the output."""
        seconds = ms * self.rng.uniform(0.9, 1.1) / 1000
        out = self.op(name, seconds, inputs, int(widths * self.HIDDEN), *[MIB // 64] * stats)
        saved = (inputs if "i" in saves else []) + ([out] if "o" in saves else [])
        self.tape.append((name, 2 * seconds, inputs, out, saved + list(range(out + 1, out + 1 + stats))))
        return out

    def block(self, x: int) -> int:
        op = self.forward
        normed = op("norm", 1, [x], 1, "i", stats=2)
        q, k, v = (op("linear", 5, [normed], 1, "i") for _ in range(3))
        q, k = (op("rotate", 2, [op("scale", 0.5, [value], 1, "")], 1, "") for value in (q, k))
        attended = op("copy", 0.7, [op("attention", 35, [q, k, v], 1, "io", stats=1)], 1, "")
        x = op("add", 0.6, [x, op("linear", 5, [attended], 1, "i")], 1, "")
        wide = op("linear", 20, [op("norm", 1, [x], 1, "i", stats=2)], 4, "i")
        gate = op("shift", 2, [op("erf", 4, [op("scale", 2, [wide], 4, "")], 4, "i")], 4, "")
        active = op("mul", 2.5, [op("scale", 2, [wide], 4, ""), gate], 4, "i")
        return op("add", 0.6, [x, op("linear", 20, [active], 1, "i")], 1, "")

    def backward(self, loss: int) -> None:
        gradients = {loss: self.op("seed", 0, [], self.size(loss), once=self.eager)}
        for name, seconds, inputs, out, saved in reversed(self.tape):
            if name in ("add", "shift"):
                made = [gradients[out]] * len(inputs)
            else:
                for value in saved if self.eager else []:
                    hold = {"first": len(self.ops), "last": len(self.ops) + len(saved) - saved.index(value)}
                    self.values[value].setdefault("holds", []).append(hold)
                    self.op("unpack", 0, [value], once=True)
                scratch = 3 * self.size(out) if name == "erf" else 0
                sizes = [self.size(value) for value in inputs]
                reads = [gradients[out], *saved]
                first = self.op(name + "_backward", seconds, reads, *sizes, once=self.eager, workspace_bytes=scratch)
                made = list(range(first, first + len(inputs)))
            for value, gradient in zip(inputs, made, strict=True):
                if value in gradients:
                    gradient = self.op("sum", 5e-4, [gradients[value], gradient], self.size(value), once=self.eager)
                gradients[value] = gradient


def transformer(layers: int, *, eager: bool = True, disk: bool = False) -> GraphFile:
    """With `eager`, backward ops run once and hold what they read. With `disk`, there is a tier of 1.5 GB/s."""
    builder = Transformer(eager)
    x = builder.op("embed", 1e-3, [], builder.HIDDEN, once=eager)
    for _ in range(layers):
        x = builder.block(x)
    builder.backward(builder.forward("loss", 6, [x], 0.1, "io"))
    tier = {"name": "disk", "capacity_bytes": 1 << 40, "write_bytes_per_second": 1.5e9, "read_bytes_per_second": 1.5e9}
    return builder.finish(tiers=[tier | {"write_latency_seconds": 2e-4, "read_latency_seconds": 2e-4}] * disk)
