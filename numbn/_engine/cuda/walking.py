"""One thread's way down its column. Indexes count elements, in 64 bits; −1 is no element."""

from typing import Any, NamedTuple

import numpy as np

from . import intrinsics as gpu
from .intrinsics import device_function
from .tiling import Tiling


class Walk(NamedTuple):
    chunk: int
    column: int
    first: int  # the first pack, counted along the column
    stride: int  # packs from one step to the next: the size of the team
    steps: int  # 0 for a thread that has no column, or none of this chunk
    lanes: int


class Cursor(NamedTuple):
    """A place in a walk."""

    step: Any  # an int32, like the pace's steps, which spares registers
    at: int
    in_run: int


class Pace(NamedTuple):
    """What it takes to move a cursor without dividing."""

    steps: Any
    at_stride: int
    in_run_stride: int
    run: int
    gap: int  # from the end of one run to the start of the next


@device_function
def specialized(tiling: Tiling, is_planar: bool) -> Tiling:
    """The tiling, with a constant for the member that is always 1 in this layout."""
    length, columns, run, across, chunk = tiling
    return Tiling(length, columns, run if is_planar else 1, 1 if is_planar else across, chunk)


@device_function
def walk_of(tiling: Tiling, block: int, lanes: int) -> Walk:
    thread, threads = gpu.thread_in_block()
    groups = gpu.divide(tiling.columns + tiling.across - 1, tiling.across)[0]
    chunk, group = gpu.divide(block, groups)
    member, place = gpu.divide(thread, tiling.across)
    team = gpu.divide(threads, tiling.across)[0]
    column, first = group * tiling.across + place, chunk * tiling.chunk + member
    ahead = min((chunk + 1) * tiling.chunk, tiling.length) - first
    steps = gpu.divide(ahead + team - 1, team)[0] if ahead > 0 and column < tiling.columns else 0
    return Walk(chunk, column, first, team, steps, lanes)


@device_function
def first_column(tiling: Tiling, walk: Walk) -> int:
    """The first of the columns that this thread's block serves."""
    return walk.column & -tiling.across


@device_function
def index_at(tiling: Tiling, walk: Walk, step: int) -> int:
    if not 0 <= step < walk.steps:
        return -1
    row, in_run = gpu.divide(walk.first + step * walk.stride, tiling.run)
    return ((row * tiling.columns + walk.column) * tiling.run + in_run) * walk.lanes


@device_function
def start(tiling: Tiling, walk: Walk) -> tuple[Pace, Cursor]:
    rows, in_run_stride = gpu.divide(walk.stride, tiling.run)
    at_stride = (rows * tiling.columns * tiling.run + in_run_stride) * walk.lanes
    gap = (tiling.columns - 1) * tiling.run * walk.lanes
    cursor = Cursor(np.int32(0), index_at(tiling, walk, 0), gpu.divide(walk.first, tiling.run)[1])
    return Pace(np.int32(walk.steps), at_stride, in_run_stride, tiling.run, gap), cursor


@device_function
def advance(pace: Pace, cursor: Cursor) -> tuple[int, Cursor]:
    """The index at the cursor, and the cursor one step on."""
    index = cursor.at if cursor.step < pace.steps else -1
    at, in_run = cursor.at + pace.at_stride, cursor.in_run + pace.in_run_stride
    if pace.run > 1 and in_run >= pace.run:  # the first test frees interleaved loops of the second
        at, in_run = at + pace.gap, in_run - pace.run
    return index, Cursor(np.int32(cursor.step + 1), at, in_run)


@device_function
def advance_twice(pace: Pace, cursor: Cursor) -> tuple[tuple[int, int], Cursor]:
    """It takes several loads in flight to hide the memory's latency."""
    first, cursor = advance(pace, cursor)
    second, cursor = advance(pace, cursor)
    return (first, second), cursor


@device_function
def channel_of(first: int, spread: int, channels: int, slot: int) -> int:
    """The channel of a thread's slot, whose first is this far along the row."""
    return gpu.divide(gpu.divide(first + slot, spread)[0], channels)[1]
