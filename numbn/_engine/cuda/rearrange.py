"""Copying between arrays of any strides, which Numba's device arrays cannot do themselves."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from ..work import Array
from .launcher import Place
from .primitives import device_function, driver, gpu
from .signatures import BYTES, WORD, Pointer, Source, pointer, several

Spec = Any  # of an array


@device_function
def _move(target: Pointer, to: int, origin: Pointer, start: int, itemsize: int) -> None:
    target[to] = origin[start]


@device_function
def _flag(target: Pointer, to: int, origin: Pointer, start: int, itemsize: int) -> None:
    bits = 0
    for byte in range(itemsize):
        bits |= origin[start * itemsize + byte]
    target[to] = bits != 0


@functools.cache
def source(itemsize: int, rank: int, is_mask: bool = False) -> Source:
    """Only bits move, so one kernel serves all the types of a size."""
    transfer = _flag if is_mask else _move

    def rearrange(
        size: int,
        shape: tuple[int, ...],
        target_strides: tuple[int, ...],
        origin_strides: tuple[int, ...],
        target: Pointer,
        origin: Pointer,
    ) -> None:
        (thread, threads), (block, blocks) = gpu.thread_in_block(), gpu.block_in_grid()
        for position in range(block * threads + thread, size, blocks * threads):
            rest, to, start = position, 0, 0
            for axis in range(rank):
                rest, index = gpu.divide(rest, shape[axis])
                to += index * target_strides[axis]
                start += index * origin_strides[axis]
            transfer(target, to, origin, start, itemsize)

    element = BYTES if is_mask else pointer(f"float{8 * itemsize}")
    arguments = WORD, *[several(WORD, rank)] * 3, element, element
    return Source(f"rearrange_{itemsize}_{rank}{'_mask' * is_mask}", rearrange, arguments)


@functools.lru_cache(maxsize=1024)
def _prepare(device: int, target: Spec, origin: Spec, is_mask: bool) -> Callable[..., None]:
    size, threads = math.prod(target.shape), driver.LIMITS.threads
    blocks = min(-(-size // threads), driver.LIMITS.blocks)
    # The target's fastest axis comes first, so that adjacent threads write adjacent elements.
    to, itemsize = target.dtype.itemsize, origin.dtype.itemsize
    axes = [
        (target.shape[axis], target.strides[axis] // to, origin.strides[axis] // itemsize)
        for axis in reversed(target.order)
    ] or [(1, 0, 0)]
    launch = driver.prepare(source(itemsize, len(axes), is_mask), blocks, threads, 0)
    layout = size, *itertools.chain(*zip(*axes, strict=True))
    return lambda stream, *addresses: launch(stream, layout + addresses)


def rearrange(place: Place, target: Array, origin: Array, mask: Spec = None) -> None:
    """Copy `origin` to `target`, which has the same shape and type. Or, with the spec to read it
    as a `mask`, say of each element whether it is not 0."""
    if 0 not in target.shape:
        stream = place.stream()
        with driver.using(place.index):
            launch = _prepare(
                place.index, place.spec(target), mask or place.spec(origin), bool(mask)
            )
            launch(stream, place.address(target), place.address(origin))
