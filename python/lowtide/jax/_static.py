"""Tells a call's arrays from its other arguments, which stay as they are."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, _ARRAYS)


def _identity(leaf: Any) -> Hashable:
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    key: Any = (type(leaf), leaf)
    return key


@jax.tree_util.register_static
class Static:
    """A pytree without its arrays. It can be hashed, so that JAX's caches can tell one call from another."""

    def __init__(self, tree: Any, others: dict[int, Any]) -> None:
        self._tree, self._others = tree, others
        self._key = tree, tuple((at, _identity(leaf)) for at, leaf in others.items())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def merge(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        count = self._tree.num_leaves
        return self._tree.unflatten([self._others[at] if at in self._others else next(rest) for at in range(count)])


def partition(value: Any) -> tuple[Static, list[Any]]:
    leaves, tree = jax.tree.flatten(value)
    others = {at: leaf for at, leaf in enumerate(leaves) if not _is_array(leaf)}
    return Static(tree, others), [leaf for at, leaf in enumerate(leaves) if at not in others]
