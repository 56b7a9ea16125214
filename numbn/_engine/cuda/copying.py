"""Copying between arrays of any strides, which Numba's device arrays cannot do themselves."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from . import driver
from . import intrinsics as gpu
from .intrinsics import device_function
from .signatures import BYTES, WORD, Pointer, Source, pointer, several
from .tiling import BLOCKS, THREADS

# Of an axis: its length, and in elements the target's stride and the origin's.
Axis = tuple[int, int, int]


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

    element = BYTES if is_mask or itemsize == 1 else pointer(f"float{8 * itemsize}")
    arguments = WORD, *[several(WORD, rank)] * 3, element, element
    return Source(f"rearrange_{itemsize}_{rank}{'_mask' * is_mask}", rearrange, arguments)


def prepare(axes: Sequence[Axis], itemsize: int, is_mask: bool) -> Callable[[int, int, int], None]:
    """A function of a stream and the addresses of the target and the origin. The target's fastest
    axis should come first, so that adjacent threads write adjacent elements."""
    size = math.prod(length for length, _, _ in axes)
    blocks = min(-(-size // THREADS), BLOCKS)
    launch = driver.prepare(source(itemsize, len(axes), is_mask), blocks, THREADS, 0)
    layout = size, *itertools.chain(*zip(*axes, strict=True))
    return lambda stream, *addresses: launch(stream, layout + addresses)
