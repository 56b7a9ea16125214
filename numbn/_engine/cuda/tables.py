"""Per-channel numbers: rows of the workspace, and the user's arrays of any float type."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..maths import Real, Reals
from .primitives import device_function, gpu
from .signatures import STORAGE, Pointer

# The kernels learn a per-channel array's type as they run, so that no mix of types compiles anew.
# An absent array's kind is the value that it stands for.
_KINDS = (*STORAGE, 0.0, 1.0)
_FLOAT16, _BFLOAT16, _FLOAT32, _FLOAT64, _ZERO, _ONE = range(len(_KINDS))
_BITS = 3  # for each kind


def pack_kinds(kinds: Sequence[str | float]) -> int:
    return sum(_KINDS.index(kind) << _BITS * position for position, kind in enumerate(kinds))


@device_function
def _kind(kinds: int, position: int) -> int:
    return (kinds >> _BITS * position) & ((1 << _BITS) - 1)


@device_function
def to_float64(value: Real) -> Real:
    return np.float64(value)


@device_function
def to_float32(value: Real) -> Real:
    return np.float32(value)


@device_function
def read_parameter(kinds: int, channel: int, array: Pointer, position: int) -> Real:
    kind = _kind(kinds, position)
    float16, bfloat16, float32, float64 = gpu.views(array)
    if kind == _FLOAT16:
        return np.float64(gpu.load((float16,), (channel,), (0,))[0][0][0])
    if kind == _BFLOAT16:
        return np.float64(gpu.load((bfloat16,), (channel,), (0,))[0][0][0])
    if kind == _FLOAT32:
        return np.float64(float32[channel])
    if kind == _FLOAT64:
        return float64[channel]
    return np.float64(1.0 if kind == _ONE else 0.0)


@device_function
def write_parameter(kinds: int, channel: int, array: Pointer, position: int, value: Real) -> None:
    kind = _kind(kinds, position)
    float16, bfloat16, float32, float64 = gpu.views(array)
    if kind == _FLOAT16:
        gpu.store((float16,), channel, ((np.float32(value),),))
    elif kind == _BFLOAT16:
        gpu.store((bfloat16,), channel, ((np.float32(value),),))
    elif kind == _FLOAT32:
        float32[channel] = value
    elif kind == _FLOAT64:
        float64[channel] = value


@device_function
def member(values: Any, offset: int, position: int) -> Any:
    return values[offset + position]


@device_function
def _put(table: Pointer, offset: int, position: int, value: Real) -> None:
    table[offset + position] = value


@device_function
def get_row(table: Pointer, fields: tuple[int, ...], row: int) -> Reals:
    """`fields` is (0, 1, ...): as a tuple, its length is known when compiling."""
    return gpu.each(member, (table, row * len(fields)), fields)


@device_function
def put_row(table: Pointer, fields: tuple[int, ...], row: int, values: Reals) -> None:
    gpu.each(_put, (table, row * len(fields)), fields, values)
