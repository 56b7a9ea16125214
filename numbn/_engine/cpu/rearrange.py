"""Copying an array of any strides to a dense one, on several threads. NumPy would use one."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..symbols import Builder, Value
from . import threads
from .native import (
    Address,
    builtin,
    c_function,
    call_at,
    emitted,
    on_the_stack,
    peek,
    pointer,
    record_at,
)

_BLOCK = 32  # elements each way of a patch that is transposed within the cache


class Axis(NamedTuple):
    size: int
    to: int  # the target's stride
    of: int  # the source's


@intrinsic
def _move(typing: Any, word: Any, target: Any, source: Any) -> Any:
    """Copy one element of the type that `word` points to."""

    def emit(builder: Builder, _: Value, target: Value, source: Value) -> None:
        bits = ir.IntType(word.dtype.bitwidth)
        value = builder.load(pointer(builder, source, bits), align=1)
        builder.store(value, pointer(builder, target, bits), align=1)

    return emitted(types.none, [word, types.int64, types.int64], emit)


def _copy(operands: Address, sizes: Address, word: Any, arrays: Address) -> int:
    """A ufunc's loop over ranges of strips. A strip is _BLOCK rows of the last two axes."""
    axes, ranges = peek(operands), peek(operands + 8)
    rank = peek(axes - 8)
    rows, columns = record_at(Axis, axes, rank - 2), record_at(Axis, axes, rank - 1)
    step = columns.size if abs(columns.of) <= abs(rows.of) else _BLOCK
    strips = (rows.size + _BLOCK - 1) // _BLOCK
    for strip in range(peek(ranges), peek(ranges + 8 * peek(sizes))):
        rest, top = strip // strips, strip % strips * _BLOCK
        target, source = peek(arrays), peek(arrays + 8)
        for number in range(rank - 3, -1, -1):
            size, to, of = record_at(Axis, axes, number)
            target, source, rest = (
                target + rest % size * to,
                source + rest % size * of,
                rest // size,
            )
        for left in range(0, columns.size, step):
            for row in range(top, min(top + _BLOCK, rows.size)):
                for column in range(left, min(left + step, columns.size)):
                    place = target + row * rows.to + column * columns.to
                    _move(word, place, source + row * rows.of + column * columns.of)
    return 0


def _launch(parallel_for: Address, loop: Address, words: Address, target: int, source: int) -> bool:
    team, operands = peek(words + 16), on_the_stack((peek(words), peek(words + 8)))
    sizes, strides, arrays = (
        on_the_stack((team, 0)),
        on_the_stack((0, 8)),
        on_the_stack((target, source)),
    )
    call_at(parallel_for, (loop, operands, sizes, strides, arrays, 1, 2, team))
    return True


@functools.cache
def _compiled(itemsize: int) -> tuple[Callable[..., bool], Any]:
    word = types.CPointer(types.Integer.from_bitwidth(8 * itemsize))
    loop = c_function(_copy, types.int64(types.int64, types.int64, word, types.int64))
    return builtin(_launch, types.boolean(*[types.int64] * 5), nogil=True), loop


def _axes(target: np.ndarray, source: np.ndarray) -> list[Axis]:
    """As few as will do. The target's fastest is last, and the source's just before it."""
    found = [Axis(1, 0, 0)] * 2
    for axis in sorted(
        map(Axis, target.shape, target.strides, source.strides), key=lambda a: -a.to
    ):
        if (found[-1].to, found[-1].of) == (axis.size * axis.to, axis.size * axis.of):
            found[-1] = axis._replace(size=found[-1].size * axis.size)
        elif axis.size > 1:
            found.append(axis)
    *slower, fastest = found
    return [*sorted(slower, key=lambda axis: (axis.size > 1, -abs(axis.of))), fastest]


def rearrange(target: np.ndarray, source: np.ndarray) -> None:
    """`np.copyto`, for arrays of one shape and type that do not overlap."""

    def on(busy: int = 1, team: int = 1, parallel_for: Address = 0) -> Callable[[], bool]:
        return functools.partial(_in_parallel, target, source, busy, team, parallel_for)

    if target.size < threads.GRAIN:
        np.copyto(target, source)
    else:
        threads.share(on, 2 * target.size, 0)


def _in_parallel(
    target: np.ndarray, source: np.ndarray, busy: int, team: int, parallel_for: Address
) -> bool:
    *slower, rows, _ = axes = _axes(target, source)
    strips = math.prod(axis.size for axis in slower) * -(-rows.size // _BLOCK)
    if busy == 1 or strips < busy:
        np.copyto(target, source)
        return True
    layout = np.array([len(axes), *(word for axis in axes for word in axis)], np.int64)
    ranges = np.minimum(strips * np.arange(team + 1) // busy, strips)
    words = np.array([layout[1:].ctypes.data, ranges.ctypes.data, team], np.int64)
    launch, loop = _compiled(target.itemsize)
    addresses = (array.ctypes.data for array in (words, target, source))
    return launch(parallel_for, loop.address, *addresses)
