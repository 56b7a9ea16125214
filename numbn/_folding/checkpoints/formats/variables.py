"""A mapping in Python: flat like a state dict, or nested and boxed like Flax's variables.

Flax is never imported. Its boxes, linen's `Partitioned` and nnx's `Variable`, are known by their
methods.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...algebra import Array, FoldError
from .edit import Edit, Entry
from .source import Source, outline, ties_in_memory
from .tree import Tree, is_blank


class Variables(Source):
    def __init__(self, mapping: Mapping[Any, Any]) -> None:
        super().__init__()
        self._mapping = mapping
        self._tree = Tree(mapping)
        self._is_flat = all(route == (key,) for key, route in self._tree.routes.items())
        self._arrays: dict[str, Array] = {}
        for key, leaf in self._tree.leaves.items():
            if is_blank(value := _unboxed(leaf)):
                continue
            try:
                self.outlines[key] = self._arrays[key] = self.load(key)
            except FoldError:
                if self._is_flat:
                    raise
                self.outlines[key] = outline(getattr(value, "shape", ()))  # such as a random key
        self.ties = ties_in_memory(self._arrays)

    def load(self, key: str) -> Array:
        if key in self._arrays:
            return self._arrays[key]
        try:
            return np.asarray(_unboxed(self._tree.leaves[key]))
        except (TypeError, ValueError, RuntimeError) as error:
            raise FoldError(f"{key!r} does not convert to a NumPy array: {error}") from error

    def edited(self, edit: Edit) -> Any:
        """Return a new mapping of the same form."""

        def leaf_of(entry: Entry) -> Any:
            old = self._tree.leaves[entry.origin]
            if entry is edit.added.get(entry.origin):  # its weight's sharding would not fit it
                bias = entry.array(self.load)
                return type(old)(bias) if _is_nnx_box(old) else bias
            if entry.make:
                return _boxed_like(old, entry.make())
            if self._is_flat and _unboxed(old) is old:
                return self._arrays.get(entry.origin, old)
            return old

        return _in_classes_of(self._mapping, self._tree.edited(edit, leaf_of))


def _is_nnx_box(leaf: Any) -> bool:
    return hasattr(type(leaf), "get_metadata")


def _is_linen_box(leaf: Any) -> bool:
    return hasattr(type(leaf), "replace_boxed")


def _unboxed(leaf: Any) -> Any:
    if _is_nnx_box(leaf):
        return leaf.get_value()
    return leaf.unbox() if _is_linen_box(leaf) else leaf


def _boxed_like(leaf: Any, array: Array) -> Any:
    if _is_nnx_box(leaf):
        return leaf.replace(array)
    return leaf.replace_boxed(array) if _is_linen_box(leaf) else array


def _in_classes_of(old: Any, new: dict[Any, Any]) -> Any:
    """Turn the dicts of `new` into a `FrozenDict` or a `State` where `old` has one."""
    if type(old).__module__.startswith("flax."):
        return type(old)(new)  # which sees to the dicts inside
    if not isinstance(old, Mapping):
        return new
    return {
        name: _in_classes_of(old.get(name), value) if isinstance(value, dict) else value
        for name, value in new.items()
    }
