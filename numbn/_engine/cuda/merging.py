"""Merging the sums of a block's threads, in float64 and in a fixed order.

Every thread of the block calls `share` for each slot and then passes one barrier, even a thread
that summed nothing. After that, any thread may `collect`.
"""

from ..maths import Reals, Routine
from .primitives import device_function, gpu
from .tables import get_row, put_row


@device_function
def share(
    merge: Routine, fields: tuple[int, ...], across: int, slots: int, slot: int, sums: Reals
) -> None:
    """Merge the threads of each warp that have the same column, into shared memory."""
    distance = gpu.WARP >> 1
    while distance >= across:
        sums = gpu.run(merge, sums, gpu.shuffle_down(sums, distance))
        distance >>= 1
    warp, lane = gpu.divide(gpu.thread_in_block()[0], gpu.WARP)
    if lane < across:
        put_row(gpu.shared_memory(), fields, (warp * across + lane) * slots + slot, sums)


@device_function
def collect(merge: Routine, fields: tuple[int, ...], places: int, place: int) -> Reals:
    """Merge the warps' sums for one of the block's `across × slots` places."""
    shared = gpu.shared_memory()
    sums = get_row(shared, fields, place)
    for warp in range(1, gpu.divide(gpu.thread_in_block()[1], gpu.WARP)[0]):
        sums = gpu.run(merge, sums, get_row(shared, fields, warp * places + place))
    return sums
