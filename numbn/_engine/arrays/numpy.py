"""NumPy arrays."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import cpu
from ..maths import Operation
from ..view import Axes, View
from ..work import Array
from .library import Library, Spec, dense_strides

_ALIGNED_FROM = 64 * cpu.PAGE  # bytes
_IN_ORDER = [tuple(range(rank)) for rank in range(65)]  # NumPy has at most 64 axes
_offsets = itertools.cycle([0, cpu.PAGE // 2])


class NumPy(Library):
    form = operator.attrgetter("shape", "strides", "dtype")  # type: ignore[assignment]

    def __str__(self) -> str:
        return "a NumPy array"

    def spec(self, array: Array) -> Spec:
        return Spec(array.shape, array.strides, array.dtype)

    def order(self, array: Array) -> tuple[Axes, bool]:
        return (_IN_ORDER[array.ndim], True) if array.flags.c_contiguous else super().order(array)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def empty(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Array:
        """A large array starts at a page. From `malloc`, an output would start just after its
        input, modulo a page. Half its stores would then straddle cache lines, and loads would wait
        for them as if they overlapped. Maps run a fifth faster without that. Every other one starts
        half a page on, since the two outputs of a call would compete for the cache too."""
        if len(shape) == 1 and shape[0] * 8 < _ALIGNED_FROM:
            return np.empty(shape, dtype)
        strides = (
            None if order == _IN_ORDER[len(order)] else dense_strides(shape, order, dtype.itemsize)
        )
        if (nbytes := math.prod(shape) * dtype.itemsize) < _ALIGNED_FROM:
            return np.ndarray(shape, dtype, None, 0, strides)
        memory = np.empty(nbytes + cpu.PAGE, np.uint8)
        start = (next(_offsets) - self.address(memory)) % cpu.PAGE
        return np.ndarray(shape, dtype, memory, start, strides)

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source, casting="unsafe")

    def copy_mask(self, target: Array, mask: Array, view: Spec) -> None:
        self.copy(target, mask.reshape(view.shape) if mask.size == target.size else mask)

    def launch(
        self,
        operation: Operation,
        view: View,
        arrays: Mapping[str, Array],
        number: Any,
        settings: tuple[float, ...],
        may_have_gaps: bool = False,
    ) -> None:
        (outer, channels, inner), order = sizes, _ = view[:2]
        x, operands = arrays["x"], dict(arrays)
        if x.shape != (outer, channels * inner) or order != (0, 1):
            for name in operation.inputs + operation.outputs:
                if name in arrays:
                    operands[name] = arrays[name].transpose(order).reshape(outer, channels * inner)
        if "mask" in arrays:
            operands["mask"] = arrays["mask"].transpose(order).reshape(outer, inner)
        if len(view.channel_axes) != 1 or operation.per_ghost:
            for name in operation.given + operation.updated + operation.results:
                if name in arrays:
                    operands[name] = arrays[name].ravel("K")  # a view, as the array is dense
        cpu.launch(operation, x.dtype, number, sizes + view.ghosts, operands, settings)

    def are_separate(self, arrays: Mapping[str, Array], written: Sequence[str]) -> bool:
        """Two arrays that own their memory share none."""
        for name, array in arrays.items():
            if array.base is not None or (name in written and not array.flags.writeable):
                return False
        return len({*map(id, arrays.values())}) == len(arrays)

    def is_writable(self, array: Array) -> bool:
        return array.flags.writeable

    def overlapping(self, array: Array, others: Sequence[Array | None]) -> list[int]:
        """Exact for slices of a common array. Only contrived strides need more work than this."""
        return [
            position
            for position, other in enumerate(others)
            if other is not None and np.may_share_memory(array, other, 100_000)  # type: ignore[arg-type]
        ]


NUMPY = NumPy()
