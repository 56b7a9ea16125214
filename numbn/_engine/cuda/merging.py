"""Merging a row of numbers from each of a block's threads, in a fixed order.

Every thread of the block calls `share` for each slot and then passes one barrier, even a thread
that summed nothing. After that, any thread may `collect`. The rows meet in a table in shared
memory, which begins at the byte `start`.
"""

import functools
import operator
from collections.abc import Callable

from ..maths import Reals, Routine, reals
from ..maths.sums import MomentSums
from . import intrinsics as gpu
from .intrinsics import device_function
from .tiling import WARP


@device_function
def share(merge: Routine, start: int, across: int, slots: int, slot: int, row: Reals) -> None:
    """Merge the threads of each warp that have the same column, into shared memory."""
    distance = WARP >> 1
    while distance >= across:
        row = gpu.run(merge, row, gpu.shuffle_down(row, distance))
        distance >>= 1
    warp, lane = gpu.divide(gpu.thread_in_block()[0], WARP)
    if lane < across:
        gpu.put_shared(start, (warp * across + lane) * slots + slot, row)


@device_function
def collect(merge: Routine, start: int, warps: int, places: int, like: Reals) -> Reals:
    """Merge the rows that the first `warps` have shared, for the place of this thread's number."""
    place = gpu.thread_in_block()[0]
    row = gpu.get_shared(start, place, like)
    for warp in range(1, warps):
        row = gpu.run(merge, row, gpu.get_shared(start, warp * places + place, like))
    return row


def _add(left: Reals, right: Reals) -> Reals:
    return tuple(map(operator.add, left, right))


def _average(left: Reals, right: Reals) -> Reals:
    """A row is a weight and some means. Equal means stay exactly as they are."""
    weight = left[0] + right[0]
    share = right[0] / reals.where(weight > 0.0, weight, 1.0)
    pairs = zip(left[1:], right[1:], strict=True)
    return weight, *(reals.multiply_add(theirs - ours, share, ours) for ours, theirs in pairs)


def _add_about_first_pivot(left: Reals, right: Reals) -> Reals:
    """Merging at the joint mean takes a division. Where the data are float32 or narrower, float64
    has digits to spare, and the pivot of any block will do."""
    first, second = MomentSums(*left), MomentSums(*right)
    moved = second.about(reals.where(first.m > 0.0, first.pivot, second.pivot))
    return first.m + moved.m, moved.pivot, first.sum_e + moved.sum_e, first.sum_ee + moved.sum_ee


@functools.cache
def _routine(function: Callable[[Reals, Reals], Reals], length: int) -> Routine:
    names = tuple(map(str, range(length)))
    return Routine(f"{function.__name__}_{length}", (names, names), names, function)


adding = functools.partial(_routine, _add)
averaging = functools.partial(_routine, _average)
NARROW_MOMENTS = _routine(_add_about_first_pivot, len(MomentSums._fields))
