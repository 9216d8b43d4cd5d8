"""`jax.checkpoint` for every policy, in a form that also saves memory on a CPU."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import Offloadable, Recompute, Saveable

from lowtide._warn import warn
from lowtide.jax import _internals, _notes, _static
from lowtide.jax._device import Device
from lowtide.jax._policy import AnyPolicy, Choices
from lowtide.jax._program import Importer, Program

_ANSWERS = {"device": Saveable, "remat": Recompute, "offload": Offloadable("device", "pinned_host")}


def checkpoint_name(x: Any, name: str) -> Any:
    """Gives an array, or each in a pytree, a name that policies can refer to. These are JAX's own tags."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"checkpoint_name takes the value and then its name, a string, but the name is {name!r}.")
    return jax.tree.map(functools.partial(_internals.name_primitive.bind, name=name), x)


def _answer(choices: Choices, device: Device, primitive: Any, *avals: Any, **params: Any) -> Any:
    # JAX does not tell a policy what an equation gives.
    outputs = jax.tree.leaves(primitive.abstract_eval(*avals, **params)[0])
    size = max(
        (math.prod(aval.shape) * _internals.item_bytes(aval) for aval in outputs if _internals.is_array(aval)),
        default=0,
    )
    return _ANSWERS[device.nearest_placement(choices.place(primitive, avals, params, size) or "remat", size)]


def _read_later(program: Program) -> set[str]:
    """The names of the values that some op in the program reads."""
    return {var.name for op in program.walk() for var in op.inputs}


class _Region:
    def __init__(self, fun: Callable[..., Any], choices: Choices, prevent_cse: bool) -> None:
        self._choices, self._prevent_cse = choices, prevent_cse
        self._on_cpu, self._elsewhere = (
            _internals.Sealed(functools.partial(_answer, choices, Device(platform)), repr(choices))
            for platform in ("cpu", "cuda")
        )
        self._offloads: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

        def flat(static: _static.Static, arrays: list[Any]) -> Any:
            args, kwargs, pinned = static.merge(arrays)
            args = [pinned[at].value if at in pinned else arg for at, arg in enumerate(args)]
            return _static.partition(fun(*args, **kwargs))

        self._flat = flat

    def _inspect(self, jaxpr: Any) -> bool:
        """Warns of what the policy cannot do here, and tells whether it offloads anything."""
        program = Importer().program(jaxpr)
        offloaded = [
            var
            for op in program.walk()
            for var in op.outputs
            if var.is_array
            and Device("cuda").nearest_placement(self._choices.place_value(op, var) or "remat", var.bytes) == "offload"
        ]
        idle = sorted({var.name for var in offloaded if var.name} - _read_later(program))
        notes = [self._choices.unmatched_names(program.names()), _notes.no_effect(idle) if idle else ""]
        notes.append(_notes.NO_OFFLOADING if offloaded and jax.default_backend() == "cpu" else "")
        for note in filter(None, notes):
            warn(note)
        return bool(offloaded)

    def __call__(self, static: _static.Static, arrays: list[Any]) -> Any:
        def run(policy: _internals.Sealed) -> Any:
            return _internals.run_region(self._flat, policy, self._prevent_cse, static, arrays)

        closed = jax.make_jaxpr(self._flat)(static, arrays)
        if closed.jaxpr not in self._offloads:
            self._offloads[closed.jaxpr] = self._inspect(closed)
        if not self._offloads[closed.jaxpr]:
            return run(self._on_cpu)
        if jax.default_backend() != "cpu":
            return run(self._elsewhere)
        # The caller may yet lower this for a device that can offload.
        return jax.lax.platform_dependent(cpu=lambda: run(self._on_cpu), default=lambda: run(self._elsewhere))


class _Pinned:
    """An argument that is not traced, even if it holds arrays."""

    def __init__(self, value: Any) -> None:
        self.value = value


def checkpoint(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    policy: AnyPolicy = None,
    prevent_cse: bool = True,
    static_argnums: int | Sequence[int] = (),
) -> Any:
    """Recomputes `fun` in the backward pass, apart from what `policy` keeps or offloads.

    `policy` is anything from `lowtide.policies`, a preset's name, a mapping from names to places, a callable, or a
    policy of JAX's own. `None` and "full" keep only the inputs, and "none" makes no region at all. Arguments other than
    arrays are static without being listed. Without `fun`, this gives a decorator.
    """
    if fun is None:
        return functools.partial(checkpoint, policy=policy, prevent_cse=prevent_cse, static_argnums=static_argnums)
    choices = Choices(policy)
    if choices.is_none:
        return fun
    region = _Region(fun, choices, prevent_cse)
    listed = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)

    @functools.wraps(fun, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= at < len(args) for at in listed):
            raise ValueError(f"static_argnums is {static_argnums}, but the call has {len(args)} positional arguments.")
        pinned = {at % len(args): _Pinned(args[at]) for at in listed}
        traced = [None if at in pinned else arg for at, arg in enumerate(args)]
        static, arrays = region(*_static.partition((traced, kwargs, pinned)))
        return static.merge(arrays)

    return checkpointed
