"""Copying between arrays of any strides, which Numba's device arrays cannot do themselves."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..arrays import Array, Spec
from .launcher import Place
from .primitives import driver, gpu
from .signatures import WORD, Source, pointer, several


@functools.cache
def source(itemsize: int, rank: int) -> Source:
    """Only bits move, so one kernel serves all the types of a size."""

    def kernel(
        size: int, shape: Any, target_strides: Any, origin_strides: Any, target: Any, origin: Any
    ) -> None:
        (thread, threads), (block, blocks) = gpu.thread_in_block(), gpu.block_in_grid()
        for position in range(block * threads + thread, size, blocks * threads):
            rest, to, start = position, 0, 0
            for axis in range(rank):
                rest, index = gpu.divide(rest, shape[axis])
                to += index * target_strides[axis]
                start += index * origin_strides[axis]
            target[to] = origin[start]

    element = f"float{8 * itemsize}"
    arguments = WORD, *[several(WORD, rank)] * 3, pointer(element), pointer(element)
    return Source(f"rearrange_{element}_{rank}", kernel, arguments)


@functools.lru_cache(maxsize=1024)
def _prepare(device: int, target: Spec, origin: Spec) -> Callable[[int, int, int], None]:
    size, threads = math.prod(target.shape), driver.LIMITS.threads
    blocks = min(-(-size // threads), driver.LIMITS.blocks)
    # The target's fastest axis comes first, so that adjacent threads write adjacent elements.
    itemsize = target.dtype.itemsize
    axes = [
        (target.shape[axis], target.strides[axis] // itemsize, origin.strides[axis] // itemsize)
        for axis in reversed(target.order)
    ] or [(1, 0, 0)]
    launch = driver.prepare(source(itemsize, len(axes)), blocks, threads, 0)
    layout = size, *zip(*axes, strict=True)
    return lambda stream, *addresses: launch(stream, *layout, *addresses)


def rearrange(place: Place, target: Array, origin: Array) -> None:
    """Copy `origin` to `target`, which has the same shape and type."""
    if 0 not in target.shape:
        stream = place.stream()
        with driver.using(place.index):
            launch = _prepare(place.index, place.spec(target), place.spec(origin))
            launch(stream, place.address(target), place.address(origin))
