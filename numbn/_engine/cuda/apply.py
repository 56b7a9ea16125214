"""The last launch: solve each channel, and stream the inputs through the map.

Where the solve only finds coefficients from given arrays, as in inference, each block solves its
own channels. Otherwise each channel must be solved exactly once: the first blocks to start do that,
and the others wait for them before they map.

A thread writes only the elements that it has just read, so an output may be an input.
"""

import functools

import numpy as np

from ..maths import Real, Reals, Routine, Stage
from . import intrinsics as gpu
from . import masking, solve, tickets
from .intrinsics import device_function
from .signatures import COUNTERS, WORD, Pointer, Pointers, Source, Variant, pointer, several, zeros
from .tables import get_row, member, rows_of_slots, solve_places, to_float32, to_float64
from .tiling import Tiling
from .walking import advance_twice, channel_of, specialized, start, walk_of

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


def solves_in_every_block(solver: solve.Solver) -> bool:
    return solver.merge is None and not solver.written


@functools.cache
def source(solver: solve.Solver, stage: Stage, variant: Variant) -> Source:
    function, fields = stage.routine, tuple(range(len(stage.own)))
    lanes, slots, slot_of_lane = variant.positions()
    _, _, is_planar, width, is_masked = variant
    valid_in = masking.ways(is_masked)[1]

    is_on_its_own, solve_block = solves_in_every_block(solver), solve.block_function(solver)
    solving, positions = solver.stage.routine, tuple(range(len(solver.stage.own)))
    narrow = to_float32 if solver.working == "float32" else to_float64
    no_row = zeros(solver.working, len(fields))

    def apply(
        tiling: Tiling,
        spread: int,
        channels: int,
        inputs: Pointers,
        flags: Pointer,
        settings: Reals,
        outputs: Pointers,
        solves: solve.Arguments,
        solvers: int,
        counters: Pointer,
    ) -> None:
        tiling, (block, blocks) = specialized(tiling, is_planar), gpu.block_in_grid()
        if not is_on_its_own:
            block = tickets.draw(counters)
            if block < solvers:
                solve_block(solves, block)
                tickets.finish(counters)
                return

        # Backwards, since what the reduction read last is still in the L2 cache.
        walk = walk_of(tiling, blocks - 1 - block, width)
        mask = masking.mask_of(flags, is_masked, is_planar, tiling, walk, spread, channels, lanes)
        if is_on_its_own:
            solve_places(
                solving, narrow, solves.given, positions, tiling, walk, len(slots), spread, channels
            )
            rows = rows_of_slots(0, tiling, slots, no_row)
        else:
            own = gpu.each(channel_of, (walk.column * len(slots), spread, channels), slots)
            tickets.wait_for(counters, solvers)
            rows = gpu.each(get_row, (solves.coefficients, fields), own)
        common = (function, settings, is_masked), outputs, gpu.each(member, (rows, 0), slot_of_lane)

        pace, cursor = start(tiling, walk)
        while cursor.step < pace.steps:
            step = cursor.step
            first, cursor = advance_twice(pace, cursor)
            second, cursor = advance_twice(pace, cursor)
            indexes = first + second
            packs = gpu.load(inputs, indexes, lanes)
            valid = gpu.each(valid_in, (mask, step), (0, 1, 2, 3), indexes)
            gpu.each(_map_pack, common, indexes, valid, packs)

    outputs = several(pointer(variant.element), len(function.gives))
    arguments = variant.arguments(len(stage.settings), outputs, solver.arguments, WORD, COUNTERS)
    return Source(f"map_{function.name}_{solver}_{variant}", apply, arguments)
