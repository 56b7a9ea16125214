"""Which of a thread's elements count. A mask has a byte for each position of each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import intrinsics as gpu
from .intrinsics import device_function
from .signatures import Pointer
from .tiling import Tiling
from .walking import Walk, index_at


class Mask(NamedTuple):
    flags: Pointer
    exists: bool
    first: int  # the byte of the thread's first pack
    stride: int  # from step to step
    offsets: tuple[int, ...]  # of each lane


@device_function
def _offset(is_planar: bool, first_slot: int, inner: int, channels: int, lane: int) -> int:
    """An interleaved pack may hold several channels, and parts of several rows."""
    run, position = gpu.divide(first_slot + lane, inner)
    return lane if is_planar else gpu.divide(run, channels)[0] * inner + position


@device_function
def mask_of(
    flags: Pointer,
    exists: bool,
    is_planar: bool,
    tiling: Tiling,
    walk: Walk,
    spread: int,
    channels: int,
    lanes: tuple[int, ...],
) -> Mask:
    pitch = walk.lanes if is_planar else gpu.divide(tiling.columns * walk.lanes, channels)[0]
    offsets = gpu.each(_offset, (is_planar, walk.column * walk.lanes, spread, channels), lanes)
    return Mask(flags, exists, walk.first * pitch, walk.stride * pitch, offsets)


@device_function
def counts(mask: Mask, step: int, lane: int) -> bool:
    at = mask.first + step * mask.stride + gpu.pick(mask.offsets, lane)
    return not mask.exists or gpu.flag(mask.flags, at)


@device_function
def _flag(flags: Pointer, index: int, start: int, offset: int) -> bool:
    return gpu.flag(flags, start + offset if index >= 0 else -1)


@device_function
def _flagged(mask: Mask, step: int, later: int, index: int) -> tuple[bool, ...]:
    start = mask.first + (step + later) * mask.stride
    return gpu.each(_flag, (mask.flags, index, start), mask.offsets)


@device_function
def _is_element(index: int, offset: int) -> bool:
    return index >= 0


@device_function
def _existing(mask: Mask, step: int, later: int, index: int) -> tuple[bool, ...]:
    return gpu.each(_is_element, (index,), mask.offsets)


@device_function
def _element(tiling: Tiling, walk: Walk, step: int, lane: int) -> int:
    index = index_at(tiling, walk, step)
    return index + lane if index >= 0 else -1


@device_function
def _any_samples(mask: Mask, tiling: Tiling, walk: Walk, lanes: int, slot: int) -> tuple[int, ...]:
    """Not the very first and last, which are often the unusual borders of an image."""
    steps = walk.steps >> 3, walk.steps >> 1, walk.steps - 1 - (walk.steps >> 3)
    return gpu.each(_element, (tiling, walk), steps, (slot, slot, slot))


@device_function
def _valid_samples(
    mask: Mask, tiling: Tiling, walk: Walk, lanes: int, slot: int
) -> tuple[int, ...]:
    """The first two that count, and the last."""
    first = second = last = (-1, slot)
    for step in range(walk.steps):
        for lane in range(slot, slot + lanes):
            if counts(mask, step, lane):
                last = step, lane
                second = last if second == first else second
                first = last if first[0] < 0 else first
    steps, own = (first[0], second[0], last[0]), (first[1], second[1], last[1])
    return gpu.each(_element, (tiling, walk), steps, own)


def ways(is_masked: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """How to find three elements of a slot, and which lanes of a pack count."""
    return (_valid_samples, _flagged) if is_masked else (_any_samples, _existing)
