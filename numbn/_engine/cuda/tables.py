"""Per-channel numbers: the user's arrays of any float type, and rows of tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..maths import Real, Reals, Routine, Stage
from . import intrinsics as gpu
from .intrinsics import device_function
from .signatures import STORAGE, WORD, Pointer, Pointers, pointer, record, several
from .tiling import Tiling
from .walking import Walk, channel_of, first_column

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
def _read_parameter(kinds: int, channel: int, array: Pointer, position: int) -> Real:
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


class Given(NamedTuple):
    """The per-channel arrays and the settings that a routine takes."""

    arrays: Pointers
    kinds: int
    settings: Reals


def given_type(stage: Stage | None) -> Any:
    arrays, settings = (len(stage.own), len(stage.settings)) if stage else (0, 0)
    any_float = pointer("float64")
    return record(Given, several(any_float, arrays), WORD, several(any_float.dtype, settings))


@device_function
def run_on_channel(
    routine: Routine, given: Given, positions: tuple[int, ...], channel: int, sums: Reals
) -> Reals:
    """`positions` is (0, 1, ...), with one member for each of the given arrays."""
    values = gpu.each(_read_parameter, (given.kinds, channel), given.arrays, positions)
    return gpu.run(routine, sums, values, given.settings)


@device_function
def _shared_row(start: int, first: int, like: Reals, slot: int) -> Reals:
    return gpu.get_shared(start, first + slot, like)


@device_function
def rows_of_slots(
    start: int, tiling: Tiling, slots: tuple[int, ...], like: Reals
) -> tuple[Reals, ...]:
    """This thread's rows of a shared table that has a row for each of the block's places."""
    first = (gpu.thread_in_block()[0] & (tiling.across - 1)) * len(slots)
    return gpu.each(_shared_row, (start, first, like), slots)


@device_function
def solve_places(
    routine: Routine,
    narrow: Any,
    given: Given,
    positions: tuple[int, ...],
    tiling: Tiling,
    walk: Walk,
    slots: int,
    spread: int,
    channels: int,
) -> None:
    """Fill the table at the start of shared memory with what a routine that takes no sums gives
    for each of the block's places. That is float64 work, so one thread does it for each place."""
    place = gpu.thread_in_block()[0]
    if place < tiling.across * slots:
        channel = channel_of(first_column(tiling, walk) * slots, spread, channels, place)
        found = run_on_channel(routine, given, positions, channel, ())
        gpu.put_shared(0, place, gpu.each(narrow, (), found))
    gpu.barrier()
