"""The third launch: stream the inputs through the map.

A thread writes only the elements that it has just read, so an output may be an input.
"""

import functools
from typing import Any

from ..maths import Map, Reals, formula
from .primitives import gpu
from .signatures import Source, Variant, pointer, several, working
from .tables import get_row, member
from .tiling import Tiling
from .walking import advance, channel_of, start, walk_of


@formula
def _coefficients(
    table: Any, fields: tuple[int, ...], spread: int, channels: int, first: int, slot: int
) -> Reals:
    return get_row(table, fields, channel_of(first + slot, spread, channels))


@formula
def _map_pack(function: Any, outputs: Any, coefficients: Any, index: int, pack: Any) -> None:
    gpu.store(outputs, index, gpu.each(function, (), pack, coefficients))


@functools.cache
def source(mapping: Map, variant: Variant) -> Source:
    function, fields = mapping.function, tuple(range(mapping.coefficients))
    lanes, slots, slot_of_lane = variant.positions()
    width = variant.width

    def kernel(
        tiling: Tiling, spread: int, channels: int, inputs: Any, outputs: Any, table: Any
    ) -> None:
        # Backwards, since what the reduction read last is still in the L2 cache.
        block, blocks = gpu.block_in_grid()
        walk = walk_of(tiling, blocks - 1 - block, width)
        common = table, fields, spread, channels, walk.column * len(slots)
        coefficients = gpu.each(member, (gpu.each(_coefficients, common, slots), 0), slot_of_lane)

        cursor = start(tiling, walk)
        while cursor.left > 0:
            indexes, cursor = advance(cursor)
            packs = gpu.load(inputs, indexes, lanes)
            gpu.each(_map_pack, (function, outputs, coefficients), indexes, packs)

    outputs = several(pointer(variant.element), mapping.outputs)
    arguments = variant.arguments(outputs, pointer(working(variant.element)))
    return Source(f"{function.__name__}_{variant}", kernel, arguments)
