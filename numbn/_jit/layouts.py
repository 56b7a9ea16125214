"""Where an array's elements must lie for the kernel, and copies for those that lie otherwise.

This follows `_engine/view.py`, so that both give the same bits. A set of axes is an integer with a
bit for each. An order of the axes is a key for each: the larger the key, the faster the axis.
"""

from typing import Any

import numba
import numpy as np
from numba.core.errors import TypingError
from numba.extending import overload
from numpy.lib.stride_tricks import as_strided

from .tuples import each

# Numba cannot index an empty tuple, so shapes and keys get one more member where they are indexed.
njit = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


@njit
def nth_axis(n: int, kept: int) -> int:
    axis = 0
    while n or not kept >> axis & 1:
        n, axis = n - (kept >> axis & 1), axis + 1
    return axis


@njit
def member(at: int, members: tuple[int, ...]) -> int:
    return (*members, 0)[at]


@njit
def dense_stride(axis: int, shape: tuple[int, ...], keys: tuple[int, ...]) -> int:
    """The stride of an axis, in elements, in an array that is dense in this order."""
    stride = 1
    for other in range(len(shape)):
        if member(other, keys) > member(axis, keys):
            stride *= max(member(other, shape), 1)
    return stride


@njit
def is_dense(array: np.ndarray, strides: tuple[int, ...]) -> bool:
    """Does the array have these strides, in elements, on each axis where that matters?"""
    for axis in range(array.ndim):
        is_off = member(axis, array.strides) != member(axis, strides) * array.itemsize
        if is_off and member(axis, array.shape) > 1:
            return array.size == 0
    return True


@njit
def memory_key(axis: int, x: np.ndarray, numbers: tuple[int, ...]) -> int:
    """Where an axis comes in x's memory order, from the slowest."""
    if is_dense(x, each(dense_stride, numbers, (x.shape, numbers))):
        return axis
    key, own = 0, abs(member(axis, x.strides))
    for other in range(x.ndim):
        stride = abs(member(other, x.strides))
        if stride == 0 and member(other, x.shape) > 1:
            return axis
        key += stride > own or (stride == own and other < axis)
    return key


@njit
def part_of(axis: int, shape: tuple[int, ...], keys: tuple[int, ...], kept: int) -> int:
    """0 for an outer axis, 1 for a channel axis and 2 for an inner one."""
    if kept >> axis & 1:
        return 1
    for other in range(len(shape)):
        if (
            kept >> other & 1
            and member(other, shape) > 1
            and member(other, keys) > member(axis, keys)
        ):
            return 0
    return 2


@njit
def work_key(axis: int, parts: tuple[int, ...], keys: tuple[int, ...]) -> int:
    return member(axis, parts) * len(keys) + member(axis, keys)


@njit
def size_of(part: int, shape: tuple[int, ...], parts: tuple[int, ...]) -> int:
    size = 1
    for axis in range(len(shape)):
        size *= member(axis, shape) if member(axis, parts) == part else 1
    return size


@njit
def strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A new array that is dense with these strides."""
    memory = np.empty(shape, dtype)
    return as_strided(memory, shape, each(_times, strides, (memory.itemsize,)))


@njit
def _times(stride: int, itemsize: int) -> int:
    return stride * itemsize


@njit
def copy(target: np.ndarray, source: np.ndarray) -> None:
    for index in np.ndindex(target.shape):
        target[index] = source[index]


def arranged(array: np.ndarray, strides: tuple[int, ...], dtype: Any) -> np.ndarray:
    """The array if it is dense with these strides and has this type, and otherwise such a copy."""
    raise NotImplementedError("this is for compiled code")


@overload(arranged, strict=False)
def _(array: Any, strides: Any, dtype: Any) -> Any:
    def convert(array: Any, strides: Any, dtype: Any) -> Any:
        new = strided(array.shape, strides, dtype)
        copy(new, array)
        return new

    def keep_or_copy(array: Any, strides: Any, dtype: Any) -> Any:
        if is_dense(array, strides):
            return array
        new = strided(array.shape, strides, dtype)
        copy(new, array)
        return new

    if array.dtype != dtype.dtype:
        return convert
    return (
        (lambda array, strides, dtype: array)
        if array.ndim == 0 or (array.ndim, array.layout) == (1, "C")
        else keep_or_copy
    )


@njit
def copy_back(pair: tuple[np.ndarray, np.ndarray]) -> None:
    original, used = pair
    if used.ctypes.data != original.ctypes.data:
        copy(original, used)


def empty_like(x: np.ndarray, strides: tuple[int, ...]) -> np.ndarray:
    """A new array in x's memory order. It is known to be C-contiguous if x is."""
    raise NotImplementedError("this is for compiled code")


@overload(empty_like, strict=False)
def _(x: Any, strides: Any) -> Any:
    if x.layout == "C":
        return lambda x, strides: np.empty(x.shape, x.dtype)
    return lambda x, strides: strided(x.shape, strides, x.dtype)


def mask_for(mask: Any, shape: Any, kept: int, keys: Any, all_axes: Any, axes: Any) -> Any:
    """A copy of the mask as booleans of x's `shape`, but for a 1 on the channel axes."""
    raise NotImplementedError("this is for compiled code")


@overload(mask_for, strict=False)
def _(mask: Any, shape: Any, kept: Any, keys: Any, all_axes: Any, axes: Any) -> Any:
    has_channel_axes = mask.ndim == len(shape)
    if not has_channel_axes and mask.ndim != len(shape) - len(axes):
        raise TypingError(f"mask has {mask.ndim} axes; it needs x's, with or without the channels'")

    def copy_of(mask: Any, shape: Any, kept: int, keys: Any, all_axes: Any, axes: Any) -> Any:
        full = each(_size_in_mask, all_axes, (shape, kept))
        steps = each(_stride_in_mask, all_axes, (mask, full, 0 if has_channel_axes else kept))
        new = strided(full, each(dense_stride, all_axes, (full, keys)), np.bool_)
        copy(new, as_strided(mask, full, steps))
        return new

    return copy_of


@njit
def _size_in_mask(axis: int, shape: tuple[int, ...], kept: int) -> int:
    return 1 if kept >> axis & 1 else member(axis, shape)


@njit
def _stride_in_mask(axis: int, mask: np.ndarray, shape: tuple[int, ...], lacks: int) -> int:
    """The mask `lacks` some axes of `shape`. If it lacks none, it may broadcast."""
    own = 0
    for before in range(axis):
        own += not lacks >> before & 1
    if lacks >> axis & 1 or (member(own, mask.shape) == 1 and not lacks):
        return 0
    if member(own, mask.shape) != member(axis, shape):
        raise ValueError("mask must have x's shape without the channel axes, or with 1 on them")
    return member(own, mask.strides)
