"""The third launch: stream the inputs through the map.

A thread writes only the elements that it has just read, so an output may be an input.
"""

import functools

import numpy as np

from ..maths import Real, Reals, Routine, Stage
from . import masking
from .primitives import device_function, gpu
from .signatures import Pointer, Pointers, Source, Variant, pointer, several, working
from .tables import get_row, member
from .tiling import Tiling
from .walking import advance, channel_of, start, walk_of

_ZERO = np.float32(0.0)


@device_function
def _kept(counts: bool, value: Real) -> Real:
    return value if counts else _ZERO


@device_function
def _map_lane(
    function: Routine, settings: Reals, is_masked: bool, counts: bool, inputs: Reals, own: Reals
) -> Reals:
    return gpu.each(_kept, (counts or not is_masked,), gpu.run(function, inputs, own, settings))


@device_function
def _map_pack(
    common: tuple[Routine, Reals, bool],
    outputs: Pointers,
    coefficients: tuple[Reals, ...],
    index: int,
    valid: tuple[bool, ...],
    pack: tuple[Reals, ...],
) -> None:
    gpu.store(outputs, index, gpu.each(_map_lane, common, valid, pack, coefficients))


@functools.cache
def source(stage: Stage, variant: Variant) -> Source:
    function, fields = stage.routine, tuple(range(len(stage.own)))
    lanes, slots, slot_of_lane = variant.positions()
    _, _, is_planar, width, is_masked = variant
    valid_in = masking.ways(is_masked)[1]

    def apply(
        tiling: Tiling,
        spread: int,
        channels: int,
        inputs: Pointers,
        flags: Pointer,
        settings: Reals,
        outputs: Pointers,
        table: Pointer,
    ) -> None:
        # Backwards, since what the reduction read last is still in the L2 cache.
        block, blocks = gpu.block_in_grid()
        walk = walk_of(tiling, blocks - 1 - block, width)
        mask = masking.mask_of(flags, is_masked, is_planar, tiling, walk, spread, channels, lanes)
        own = gpu.each(channel_of, (walk.column * len(slots), spread, channels), slots)
        coefficients = gpu.each(member, (gpu.each(get_row, (table, fields), own), 0), slot_of_lane)
        common = (function, settings, is_masked), outputs, coefficients

        cursor = start(tiling, walk)
        while cursor.left > 0:
            step = walk.steps - cursor.left
            indexes, cursor = advance(cursor)
            packs = gpu.load(inputs, indexes, lanes)
            valid = gpu.each(valid_in, (mask, step), (0, 1, 2, 3), indexes)
            gpu.each(_map_pack, common, indexes, valid, packs)

    outputs = several(pointer(variant.element), len(function.gives))
    arguments = variant.arguments(len(stage.settings), outputs, pointer(working(variant.element)))
    return Source(f"map_{function.name}_{variant}", apply, arguments)
