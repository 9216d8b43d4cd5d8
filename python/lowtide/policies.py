"""What to keep, offload and recompute: JAX's policies under JAX's names, and MaxText's presets.

What these do not list is recomputed. Policies print as they are written, and compare by what they keep.
"""

from collections.abc import Iterable as _Iterable

from lowtide import _core
from lowtide._core import Policy, TensorInfo
from lowtide._policy import PolicyLike as _PolicyLike
from lowtide._policy import as_policy as _as_policy
from lowtide._policy import checked_mapping as _checked_mapping

__all__ = [
    "Policy",
    "TensorInfo",
    "checkpoint_dots",
    "checkpoint_dots_with_no_batch_dims",
    "custom",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "everything_saveable",
    "nothing_saveable",
    "offload_dot_with_no_batch_dims",
    "preset",
    "save_and_offload_only_these_names",
    "save_any_names_but_these",
    "save_anything_except_these_names",
    "save_from_both_policies",
    "save_only_these_names",
]

everything_saveable: Policy = _core.everything_saveable()
nothing_saveable: Policy = _core.nothing_saveable()
dots_saveable: Policy = _core.dots_saveable()
dots_with_no_batch_dims_saveable: Policy = _core.dots_with_no_batch_dims_saveable()
checkpoint_dots: Policy = dots_saveable
checkpoint_dots_with_no_batch_dims: Policy = dots_with_no_batch_dims_saveable


def _names(argument: str, names: _Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"{argument} takes a list of names, not one string: write [{names!r}].")
    listed = list(names)
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{argument} takes each name as a string of its own, but got {name!r}.")
    return listed


def save_only_these_names(*names_which_can_be_saved: str) -> Policy:
    """Keeps the tensors that have one of these names."""
    return _core.save_only_these_names(_names("save_only_these_names", names_which_can_be_saved))


def save_any_names_but_these(*names_not_to_save: str) -> Policy:
    """Keeps every named tensor but these, and no unnamed one."""
    return _core.save_any_names_but_these(_names("save_any_names_but_these", names_not_to_save))


def save_anything_except_these_names(*names_not_to_save: str) -> Policy:
    """Keeps every tensor but these."""
    return _core.save_anything_except_these_names(_names("save_anything_except_these_names", names_not_to_save))


def offload_dot_with_no_batch_dims(offload_src: str, offload_dst: str) -> Policy:
    """Offloads the outputs of linear layers. The memory kinds must be "device" and "pinned_host"."""
    return _core.offload_dot_with_no_batch_dims(offload_src, offload_dst)


def save_and_offload_only_these_names(
    *,
    names_which_can_be_saved: _Iterable[str],
    names_which_can_be_offloaded: _Iterable[str],
    offload_src: str,
    offload_dst: str,
) -> Policy:
    """Keeps the first names and offloads the second. The memory kinds must be "device" and "pinned_host"."""
    return _core.save_and_offload_only_these_names(
        _names("names_which_can_be_saved", names_which_can_be_saved),
        _names("names_which_can_be_offloaded", names_which_can_be_offloaded),
        offload_src,
        offload_dst,
    )


def save_from_both_policies(policy_1: _PolicyLike, policy_2: _PolicyLike) -> Policy:
    """Saves what either saves.

    Where one keeps a tensor and the other offloads it, the one that lists its name decides; if neither does, it is
    offloaded.
    """
    return _core.save_from_both_policies(_as_policy(policy_1), _as_policy(policy_2))


def preset(name: str) -> Policy:
    """One of MaxText's presets, such as "minimal". `policy=` also takes the name alone."""
    if not isinstance(name, str):
        raise TypeError(f'A preset is named by a string, such as "full" or "none", not by {name!r}.')
    return _as_policy(name)


def custom(**keys: str) -> Policy:
    """MaxText's `custom` preset, as in `custom(context="device", decoder_layer_input="offload")`."""
    return _core.custom(_checked_mapping(keys))
