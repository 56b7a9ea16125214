"""One thread's way down its column. Indexes count elements, in 64 bits; −1 is no element."""

from typing import NamedTuple

from .primitives import device_function, gpu
from .tiling import Tiling


class Walk(NamedTuple):
    chunk: int
    column: int
    first: int  # the first pack, counted along the column
    stride: int  # packs from one step to the next: the size of the team
    steps: int  # 0 for a thread that has no column, or none of this chunk
    lanes: int


class Cursor(NamedTuple):
    """A place in a walk, and what it takes to move on without dividing."""

    left: int  # steps
    at: int
    in_run: int
    at_stride: int
    in_run_stride: int
    run: int
    gap: int  # from the end of one run to the start of the next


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
def index_at(tiling: Tiling, walk: Walk, step: int) -> int:
    if not 0 <= step < walk.steps:
        return -1
    row, in_run = gpu.divide(walk.first + step * walk.stride, tiling.run)
    return ((row * tiling.columns + walk.column) * tiling.run + in_run) * walk.lanes


@device_function
def start(tiling: Tiling, walk: Walk) -> Cursor:
    rows, in_run_stride = gpu.divide(walk.stride, tiling.run)
    return Cursor(
        walk.steps,
        index_at(tiling, walk, 0),
        gpu.divide(walk.first, tiling.run)[1],
        (rows * tiling.columns * tiling.run + in_run_stride) * walk.lanes,
        in_run_stride,
        tiling.run,
        (tiling.columns - 1) * tiling.run * walk.lanes,
    )


@device_function
def _step(cursor: Cursor) -> tuple[int, Cursor]:
    left, at, in_run, at_stride, in_run_stride, run, gap = cursor
    index = at if left > 0 else -1
    at, in_run = at + at_stride, in_run + in_run_stride
    if in_run >= run:
        at, in_run = at + gap, in_run - run
    return index, Cursor(left - 1, at, in_run, at_stride, in_run_stride, run, gap)


@device_function
def advance(cursor: Cursor) -> tuple[tuple[int, int, int, int], Cursor]:
    """The next four indexes. It takes several loads in flight to hide the memory's latency."""
    first, cursor = _step(cursor)
    second, cursor = _step(cursor)
    third, cursor = _step(cursor)
    fourth, cursor = _step(cursor)
    return (first, second, third, fourth), cursor


@device_function
def channel_of(first: int, spread: int, channels: int, slot: int) -> int:
    """The channel of a thread's slot, whose first is this far along the row."""
    return gpu.divide(gpu.divide(first + slot, spread)[0], channels)[1]
