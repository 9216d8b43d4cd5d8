"""Which values XLA really writes to memory, and what each of its fused kernels costs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from lowtide import _core
from lowtide.jax._primitives import CHEAP, FUSIBLE, LAYOUTS, RANDOM, REDUCTIONS, VIEWS
from lowtide.jax._program import Op, Program, Var

_LONGEST_SHARED_CHAIN = 16  # Each reader repeats a fused chain, so code would grow with the square of its length.


@dataclass(eq=False)
class Kernel:
    ops: list[Op]  # In order. Only the last one's outputs reach memory.
    inputs: list[Var]
    late: bool = False  # Written in the forward pass, but read only by the backward pass.

    @property
    def root(self) -> Op:
        return self.ops[-1]


class _Fusion:
    """Finds the values that are computed inside their readers."""

    def __init__(self, program: Program, stored: Collection[Var]) -> None:
        self._program = program
        self._free = set(program.inputs)
        self._readers: dict[Var, list[Op]] = defaultdict(list)
        for op in program.ops:
            for var in dict.fromkeys(op.inputs):
                self._readers[var].append(op)
        self._stored = {*program.outputs, *stored}
        self._operands = self._find_operands()
        self._sources: dict[Var, frozenset[Var]] = {}
        self.fused: dict[Var, Op] = {}
        self._fuse_what_is_no_smaller_than_its_sources()
        self._fuse_into_single_readers()

    def _find_operands(self) -> set[Var]:
        """The values that a product or another unfused op reads, as they are or rearranged."""
        operands: set[Var] = set()
        for op in reversed(self._program.ops):
            if op.name not in FUSIBLE | REDUCTIONS or (op.name in LAYOUTS and op.outputs[0] in operands):
                operands.update(op.inputs)
        return operands

    def _may_fuse(self, op: Op) -> bool:
        if op.name not in FUSIBLE or op.once or op.outputs[0] in self._stored:
            return False
        return op.name in LAYOUTS or op.outputs[0] not in self._operands

    def _reads(self, op: Op) -> frozenset[Var]:
        direct = (var for var in op.inputs if var.constant is None and var not in self._free)
        return frozenset().union(*(self._sources.get(var, (var,)) for var in direct))

    def _fuse_what_is_no_smaller_than_its_sources(self) -> None:
        lengths: dict[Var, int] = {}
        for op in self._program.ops:
            if op.name not in LAYOUTS | CHEAP or not self._may_fuse(op):
                continue
            output, reads = op.outputs[0], self._reads(op)
            length = 1 + max((lengths.get(var, 0) for var in op.inputs), default=0)
            if length > _LONGEST_SHARED_CHAIN and len(self._readers[output]) > 1:
                continue
            if _bytes(reads) <= 1.1 * output.bytes:
                self.fused[output], self._sources[output], lengths[output] = op, reads, length

    def _fuse_into_single_readers(self) -> None:
        # An op's level is the latest unfused op that it waits for. Fusing across levels makes inputs wait longer.
        levels: dict[Var, int] = {}
        waits: dict[Op, int] = {}
        for index, op in enumerate(self._program.ops):
            waits[op] = max((levels.get(var, -1) for var in op.inputs), default=-1)
            levels.update(dict.fromkeys(op.outputs, waits[op] if op.name in FUSIBLE else index))

        owners: dict[Var, set[Op]] = defaultdict(set)
        reads: dict[Op, frozenset[Var]] = {}
        for op in reversed(self._program.ops):
            output = op.outputs[0] if op.name in FUSIBLE else None
            if output and output not in self.fused and self._may_fuse(op) and len(owners[output]) == 1:
                (owner,) = owners[output]
                added = self._reads(op) - reads[owner]
                if waits[op] == waits[owner] or _bytes(added) <= output.bytes:
                    self.fused[output] = op
                    reads[owner] |= added
            if output in self.fused:
                kernels = owners[output]
            else:
                kernels, reads[op] = {op}, self._reads(op)
            for var in op.inputs:
                if len(owners[var]) < 2:
                    owners[var] |= kernels


def _bytes(values: Iterable[Var]) -> int:
    return sum(var.bytes for var in values)


def fuse(program: Program, stored: Collection[Var]) -> list[Kernel]:
    """The program's kernels in a valid order. The values in `stored` reach memory in any case."""
    fused = _Fusion(program, stored).fused
    position = {op: index for index, op in enumerate(program.ops)}
    kernels = []
    for root in program.ops:
        if root.outputs and root.outputs[0] in fused:
            continue
        ops, pending = {root}, [root]
        inputs: dict[Any, Any] = {}
        while pending:
            for var in pending.pop().inputs:
                if var in fused and fused[var] not in ops:
                    ops.add(fused[var])
                    pending.append(fused[var])
                elif var not in fused and var.constant is None:
                    inputs[var] = None
        kernels.append(Kernel(sorted(ops, key=position.__getitem__), list(inputs)))
    return _sink(kernels, {*program.outputs, *stored})


def _sink(kernels: list[Kernel], stored: set[Var]) -> list[Kernel]:
    """JAX computes the factors of a derivative in the forward pass. This moves each to just before its first reader."""
    read_forward = set(stored)
    waiting: dict[Var, Kernel] = {}
    for kernel in reversed(kernels):
        root = kernel.root
        if root.backward:
            continue
        kernel.late = root.name in FUSIBLE and not root.once and root.outputs[0] not in read_forward
        if kernel.late:
            waiting[root.outputs[0]] = kernel
        else:
            read_forward.update(kernel.inputs)

    ordered = []
    pending = [kernel for kernel in reversed(kernels) if not kernel.late]
    while pending:
        if missing := next((var for var in pending[-1].inputs if var in waiting), None):
            pending.append(waiting.pop(missing))
        else:
            ordered.append(pending.pop())
    return ordered


def workspace_bytes(kernel: Kernel, rows: Collection[Var]) -> int:
    """What a kernel takes only while it runs. `rows` are sliced from a stack when they are read."""
    root = kernel.root
    if root.name in FUSIBLE | REDUCTIONS:
        return 0
    if root.name in RANDOM:
        return 3 * _bytes(root.outputs)
    makers = {op.outputs[0]: op for op in kernel.ops[:-1]}

    def is_copied(var: Var) -> bool:
        while var in makers and makers[var].name in VIEWS:
            var = makers[var].inputs[0]
        return var in makers or var in rows

    # A loop's carry starts in the buffer in which it ends.
    carried = {(var.shape, var.bytes) for var in root.outputs} if root.bodies else set()
    return _bytes(var for var in set(root.inputs) if is_copied(var) and (var.shape, var.bytes) not in carried)


def seconds(kernel: Kernel, profile: _core.DeviceProfile) -> float:
    """By the core's cost model. The time of a container's bodies is not included."""
    root = kernel.root
    if root.bodies:
        return 0.0
    widest = max((var.bytes for var in root.inputs + root.outputs), default=0)
    moved = _bytes(root.outputs) + sum(min(var.bytes, widest) for var in kernel.inputs)
    return sum(
        profile.op_seconds(
            op.name,
            elements=max((var.elements for var in _sized(op)), default=0),
            bytes=moved if op is root else 0,
            contracted=_contracted(op),
            element_bytes=_element_bytes(op),
            tf32=op.params.get("precision") is None,
        )
        for op in kernel.ops
        if op is root or op.name not in LAYOUTS
    )


def _sized(op: Op) -> list[Var]:
    return op.outputs if _contracted(op) or op.name in FUSIBLE or op.name == "gather" else op.inputs + op.outputs


def _element_bytes(op: Op) -> int:
    return op.inputs[0].bytes // max(op.inputs[0].elements, 1) if op.inputs else 4


def _contracted(op: Op) -> float:
    if op.name == "dot_general":
        return math.prod(op.inputs[0].shape[axis] for axis in op.params["dimension_numbers"][0][0])
    if op.name == "ragged_dot_general":
        return op.inputs[0].shape[-1]
    if op.name == "conv_general_dilated":
        weights = op.inputs[1]
        return weights.elements / max(weights.shape[op.params["dimension_numbers"].rhs_spec[0]], 1)
    return 0
