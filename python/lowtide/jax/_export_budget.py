"""What exporting adds for a budgeted step: its plan, and a check of the program as it will be loaded."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from lowtide import _core
from lowtide.jax._budgeted import Jitted, ValueAndGrad


def planned(
    fn: Callable[..., Any], arguments: tuple[Any, ...], platform: str
) -> tuple[Callable[..., Any], Sequence[str], int | None]:
    """The function to export for `platform`, the flags that its plan relies on, and its budget, if it has one."""
    if not isinstance(fn, Jitted | ValueAndGrad):
        return fn, (), None
    sizes = (size for leaf in jax.tree.leaves(arguments) for size in getattr(leaf, "shape", ()))
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise ValueError(
            "A budget holds for one size, so a budgeted step is exported at concrete shapes, not symbolic."
        )
    if isinstance(fn, ValueAndGrad):
        return fn, (), fn._jitted._budget_bytes
    plan = fn._planned(*arguments, platform=None if platform == jax.export.default_export_platform() else platform)
    return plan.function, plan.xla_flags, plan.budget_bytes


def verify(
    exported: jax.export.Exported, budget_bytes: int, flags: Mapping[str, Any], donated: Sequence[int], mesh: Any
) -> dict[str, Any]:
    """The manifest's entry. Only the platform that is present can be compiled for, and so verified."""
    here = jax.export.default_export_platform()
    if here not in flags or isinstance(mesh, jax.sharding.AbstractMesh):
        return {"bytes": budget_bytes, "verified_peaks": {}}
    shardings = [None] * len(exported.in_avals) if mesh is None else exported.in_shardings_jax(mesh)
    specs = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s) for a, s in zip(exported.in_avals, shardings, strict=True)
    ]
    call = jax.jit(exported.call, donate_argnums=donated, compiler_options=flags[here])
    sizes: Any = call.lower(*exported.in_tree.unflatten(specs)[0]).compile().memory_analysis()
    parts = {
        "arguments": sizes.argument_size_in_bytes,
        "outputs": sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
        "temporaries": sizes.temp_size_in_bytes,
    }
    peak = sum(parts.values())
    if peak > budget_bytes:
        place = f"{exported.fun_name} as exported for {here}, with its XLA flags"
        _core.raise_budget_error(
            budget_bytes, peak, list(parts.items()), place, "Raise the budget or change the flags."
        )
    return {"bytes": budget_bytes, "verified_peaks": {here: peak}}
