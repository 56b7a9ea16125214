"""What the engine needs of an array library, on one device."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..work import Array, Launch, Work

Axes = tuple[int, ...]

BOOL, FLOAT32, FLOAT64 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.float64)


class Spec(NamedTuple):
    """An array without its values. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any  # a NumPy dtype, or the library's own name for a type that NumPy lacks

    @classmethod
    def dense(cls, shape: tuple[int, ...], order: Axes, dtype: Any) -> "Spec":
        return cls(shape, dense_strides(shape, order, dtype.itemsize), dtype)

    @property
    def order(self) -> Axes:
        """The axes from the slowest in memory to the fastest."""
        axes = tuple(range(len(self.shape)))
        if self.is_dense(axes) or any(self.strides[a] == 0 and self.shape[a] > 1 for a in axes):
            return axes
        return tuple(sorted(axes, key=lambda axis: -abs(self.strides[axis])))

    def is_dense(self, order: Axes) -> bool:
        """Are the elements contiguous when the axes are taken in this order?"""
        wanted = dense_strides(self.shape, order, self.dtype.itemsize)
        axes = zip(self.shape, self.strides, wanted, strict=True)
        return 0 in self.shape or all(size == 1 or has == needs for size, has, needs in axes)

    def pitch(self, outer: Axes, row: Axes) -> int | None:
        """The bytes from row to row, if each row is contiguous and they lie evenly apart."""
        wanted = dense_strides(self.shape, (*outer, *row), self.dtype.itemsize)
        if self.is_dense((*outer, *row)):
            return self.dtype.itemsize * math.prod(self.shape[axis] for axis in row)
        if any(self.shape[axis] > 1 and self.strides[axis] != wanted[axis] for axis in row):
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
    faster = {axis: order[place + 1 :] for place, axis in enumerate(order)}
    return tuple(
        itemsize * math.prod(max(shape[other], 1) for other in faster[axis])
        for axis in range(len(shape))
    )


class Library(Protocol):
    is_gpu: bool = False  # if not, its kernels also take an input whose rows lie apart

    def key(self, arrays: Sequence[Array | None]) -> Hashable:
        """A quick stand-in for the arrays' specs: equal keys mean equal specs."""
        return tuple([a if a is None else (a.shape, a.strides, a.dtype) for a in arrays])

    def spec(self, array: Array) -> Spec: ...

    def address(self, array: Array) -> int: ...

    def allocator(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Callable[[], Array]:
        """A function that makes uninitialized arrays, dense in `order`."""

    def copy(self, target: Array, source: Array) -> None: ...

    def copy_mask(self, target: Array, mask: Array, view: Spec) -> None:
        """Write `mask != 0`, with the mask's memory read as `view`."""

    def launcher(self, work: Work) -> Launch: ...

    def is_writable(self, array: Array) -> bool:
        return True

    def overlapping(self, array: Array, others: Sequence[Array | None]) -> list[int]:
        """The positions of the others that share memory with `array`."""
        own = self.spec(array).span(self.address(array))
        spans = [range(0) if a is None else self.spec(a).span(self.address(a)) for a in others]
        return [i for i, s in enumerate(spans) if max(s.start, own.start) < min(s.stop, own.stop)]
