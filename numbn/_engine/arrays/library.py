"""What the engine needs of an array library, on one device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..maths import Operation
from ..view import Axes, View
from ..work import Array

BOOL, FLOAT32, FLOAT64 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.float64)


class Spec(NamedTuple):
    """An array without its values. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any  # a NumPy dtype, or the library's own name for a type that NumPy lacks

    @property
    def order(self) -> Axes:
        """The axes from the slowest in memory to the fastest."""
        axes = tuple(range(len(self.shape)))
        if self.is_dense(axes) or any(self.strides[a] == 0 and self.shape[a] > 1 for a in axes):
            return axes
        return tuple(sorted(axes, key=lambda axis: -abs(self.strides[axis])))

    def is_dense(self, order: Axes) -> bool:
        """Are the elements contiguous when the axes are taken in this order?"""
        shape, strides, wanted = self.shape, self.strides, self.dtype.itemsize
        for axis in reversed(order):
            if strides[axis] != wanted and shape[axis] != 1:
                return 0 in shape
            wanted *= shape[axis]
        return True

    def pitch(self, view: View) -> int | None:
        """The bytes from row to row, if each row is contiguous and they lie evenly apart."""
        outer, row = view.order[: view.outer_axes], view.order[view.outer_axes :]
        if self.is_dense(view.order):
            return self.dtype.itemsize * view.sizes[1] * view.sizes[2]
        if not self.is_dense(row):
            return None
        slow, *faster = [axis for axis in outer if self.shape[axis] > 1]
        for axis in faster:
            if self.strides[slow] != self.strides[axis] * self.shape[axis]:
                return None
            slow = axis
        return self.strides[slow]

    def repeats_elements(self) -> bool:
        """Might two indices lead to the same memory?"""
        reach = self.dtype.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return 0 not in self.shape
            reach += stride * (size - 1)
        return False

    def span(self, address: int) -> range:
        """The addresses from the array's first byte to its last."""
        if 0 in self.shape:
            return range(0)
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return range(address + low, address + high + self.dtype.itemsize)


def dense_strides(shape: Sequence[int], order: Axes, itemsize: int) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= shape[axis] or 1
    return tuple(strides)


class Library(Protocol):
    is_gpu: bool = False

    def spec(self, array: Array) -> Spec: ...

    def form(self, array: Array) -> tuple[Any, ...]:
        """The spec as any tuple, which may be quicker to make."""
        return self.spec(array)

    def order(self, array: Array) -> tuple[Axes, bool]:
        """The array's memory order, and whether it is dense in that order."""
        spec = self.spec(array)
        if spec.is_dense(order := tuple(range(len(spec.shape)))):
            return order, True
        return (order := spec.order), spec.is_dense(order)

    def address(self, array: Array) -> int: ...

    def empty(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Array:
        """An uninitialized array that is dense in `order`."""

    def copy(self, target: Array, source: Array) -> None: ...

    def copy_mask(self, target: Array, mask: Array, view: Spec) -> None:
        """Write `mask != 0`, with the mask's memory read as `view`."""

    def can_read(self, spec: Spec, view: View) -> bool:
        """Can the kernels take this input as it lies? Those of the CPU allow gaps between rows."""
        return spec.is_dense(view.order) if self.is_gpu else spec.pitch(view) is not None

    def launch(
        self,
        operation: Operation,
        view: View,
        arrays: Mapping[str, Array],
        number: Any,
        settings: tuple[float, ...],
        may_have_gaps: bool = False,
    ) -> None:
        """Run the kernels. `number` is the type of the per-channel results."""

    def are_separate(self, arrays: Mapping[str, Array], written: Sequence[str]) -> bool:
        """Is it plain at a glance that the `written` ones of some dense arrays may be written, and
        that no two of the arrays overlap?"""
        end = 0
        sizes = [math.prod(array.shape) * array.dtype.itemsize for array in arrays.values()]
        for start, size in sorted(zip(map(self.address, arrays.values()), sizes, strict=True)):
            if start < end:
                return False
            end = start + size
        return True

    def is_writable(self, array: Array) -> bool:
        return True

    def overlapping(self, array: Array, others: Sequence[Array | None]) -> list[int]:
        """The positions of the others that share memory with `array`."""
        own = self.spec(array).span(self.address(array))
        spans = [range(0) if a is None else self.spec(a).span(self.address(a)) for a in others]
        return [i for i, s in enumerate(spans) if max(s.start, own.start) < min(s.stop, own.stop)]
