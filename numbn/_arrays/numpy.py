"""NumPy arrays."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .._kernels import cpu
from .._kernels.operations import Work
from .library import Array, Axes, Launch, Library, Spec

# An ndarray's data pointer comes straight after its object header; NumPy's C API fixes that.
# Kernels read it from there, since `.ctypes.data` would take longer than a small batch does.
_DATA_FIELD = object.__basicsize__


class NumPy(Library):
    def __str__(self) -> str:
        return "a NumPy array"

    def key(self, arrays: Sequence[Array | None]) -> Hashable:
        return tuple([a if a is None else (a.shape, a.strides, a.dtype) for a in arrays])

    def spec(self, array: Array) -> Spec:
        return Spec(array.shape, array.strides, array.dtype)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def allocator(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Callable[[], Array]:
        empty = functools.partial(np.empty, tuple(shape[axis] for axis in order), dtype)
        if list(order) == sorted(order):
            return empty
        back = tuple(order.index(axis) for axis in range(len(shape)))
        return lambda: empty().transpose(back)

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source)

    def launcher(self, work: Work) -> Launch:
        return cpu.Launcher(work, id, _DATA_FIELD)

    def is_writable(self, array: Array) -> bool:
        return array.flags.writeable

    def overlapping(self, array: Array, others: Sequence[Array | None]) -> list[int]:
        is_view = array.base is not None
        return [
            position
            for position, other in enumerate(others)
            if other is not None
            and (other is array or ((is_view or other.base is not None) and _share(array, other)))
        ]


def _share(first: Array, second: Array) -> bool:
    """Exact for slices of a common array. Only contrived strides need more work than this."""
    return np.may_share_memory(first, second, max_work=100_000)  # type: ignore[arg-type]


NUMPY = NumPy()
