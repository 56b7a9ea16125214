"""NumPy arrays."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import cpu
from ..work import Array, Launch, Work
from .library import Axes, Library, Spec, dense_strides

_ALIGNED_FROM = 64 * cpu.PAGE  # bytes


class NumPy(Library):
    def __str__(self) -> str:
        return "a NumPy array"

    def spec(self, array: Array) -> Spec:
        return Spec(array.shape, array.strides, array.dtype)

    def address(self, array: Array) -> int:
        if not cpu.ndarrays.are_readable():
            return array.ctypes.data
        return ctypes.c_size_t.from_address(id(array) + cpu.ndarrays.DATA).value

    def allocator(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Callable[[], Array]:
        nbytes = math.prod(shape) * dtype.itemsize
        strides = dense_strides(shape, order, dtype.itemsize)
        if nbytes < _ALIGNED_FROM:
            if list(order) == sorted(order):
                return functools.partial(np.empty, shape, dtype)
            return lambda: np.ndarray(shape, dtype, strides=strides)

        offsets = itertools.cycle([0, cpu.PAGE // 2])

        def at_a_page() -> Array:
            """From `malloc`, an output would start just after its input, modulo a page. Half its
            stores would then straddle cache lines, and loads would wait for them as if they
            overlapped. Maps run a fifth faster without that. Every other one starts half a page
            on, since the two outputs of a call would compete for the cache too."""
            memory = np.empty(nbytes + cpu.PAGE, np.uint8)
            start = (next(offsets) - self.address(memory)) % cpu.PAGE
            return np.ndarray(shape, dtype, memory, start, strides)

        return at_a_page

    def copy(self, target: Array, source: Array) -> None:
        cpu.rearrange(target, source)

    def copy_mask(self, target: Array, mask: Array, view: Spec) -> None:
        if mask.size == target.size:
            viewed = mask.reshape(view.shape)
        else:
            viewed = np.broadcast_to(mask, view.shape)
        np.copyto(target, viewed, casting="unsafe")

    def launcher(self, work: Work) -> Launch:
        return cpu.Launcher(work, None if cpu.ndarrays.are_readable() else self.address).launch

    def is_writable(self, array: Array) -> bool:
        return array.flags.writeable

    def overlapping(self, array: Array, others: Sequence[Array | None]) -> list[int]:
        found, is_view = [], array.base is not None
        for position, other in enumerate(others):
            if other is None or not (is_view or other is array or other.base is not None):
                continue  # two arrays that own their memory share none
            # Exact for slices of a common array. Only contrived strides need more work than this.
            if np.may_share_memory(array, other, 100_000):  # type: ignore[arg-type]
                found.append(position)
        return found


NUMPY = NumPy()
