"""The one CPU kernel, compiled on first use for an operation, a type and a layout."""

import functools
from typing import Any

import numpy as np
from numba import cfunc, types

from ..caching import cached
from ..formulas import Settings
from ..operations import Operation
from . import interleaved, planar, steps
from .job import FUSED, MAP, NUMPY_DATA, REDUCE, SOLVE, WORKSPACE, Job, job_types, record
from .memory import address, locate, moved
from .tiling import channels_of, share, sweep, tile_at
from .vectors import round_to_float32, round_to_float64


@functools.cache
def compile_kernel(
    operation: Operation, element: str, present: tuple[bool, ...], is_planar: bool
) -> Any:
    # Numba prunes the branches on these constants, and its cache can key on them all.
    terms, merge, _, finds_mean = operation.reduction or (None, None, 0, False)
    function = operation.map and operation.map.function
    solve = operation.solve
    reduces, maps, interleaves = terms is not None, function is not None, not is_planar
    loops = planar if is_planar else interleaved
    reduce, apply = loops.reduce, loops.apply
    rounded = round_to_float64 if element == "float64" else round_to_float32
    # Rows taken together. Beyond eight streams in all, they evict each other from the L1 cache.
    reduce_depth, map_depth = (0, 1, 2, 3) if len(present) < 3 else (0, 1), (0, 1)
    retries = finds_mean and element == "float64"

    def kernel(job_pointer: Any, arguments: Any, phases: int, part: int) -> None:
        job, settings = job_pointer[0], arguments[0]
        tiling, scratch = job.tiling, job.scratch
        inputs = locate(job.inputs, arguments, job.field)
        given = locate(job.given, arguments, job.field)
        workspace = (address(WORKSPACE, arguments, NUMPY_DATA) + 63) & -64
        own = workspace + part * job.part_pitch

        chunks = tiling.bands * tiling.pieces
        at_once = chunks if phases & SOLVE else 1  # solving needs a whole group
        start, stop = share(tiling.groups * chunks // at_once, np.int64(part), job.parts)
        for turn in range(start, stop):
            # Maps go backwards, since what the reduction read last is still in the cache.
            task = start + stop - 1 - turn if phases == MAP else turn
            group, first_chunk = divmod(task * at_once, chunks)
            first, channels = channels_of(tiling, group)
            place = workspace + (part if phases == FUSED else group) * job.group_pitch
            partials, coefficients = moved(job.partials, place), moved(job.coefficients, place)

            if reduces:  # noqa: SIM102
                if phases & REDUCE:
                    pivots = moved(scratch.pivots, own)
                    columns = moved(scratch.column_sums, own)
                    for chunk in range(first_chunk, first_chunk + at_once):
                        tile = tile_at(tiling, is_planar, group, chunk)
                        if finds_mean:
                            steps.sample_pivots(inputs, tile, pivots)
                        else:
                            steps.given_pivots(rounded, given, first, channels, pivots)
                        may_retry = retries
                        while True:
                            loop_pivots = pivots
                            if interleaves:
                                spare = moved(scratch.column_pivots, own)
                                loop_pivots = steps.to_columns(tiling, channels, pivots, spare)
                            steps.clear(columns, channels * tiling.spread * tiling.repeats)
                            sweep(reduce, tile, reduce_depth, (terms, inputs, loop_pivots, columns))
                            spare_sums = moved(scratch.sums, own)
                            sums = steps.to_channels(tiling, channels, columns, spare_sums)
                            if retries:  # noqa: SIM102
                                if may_retry and steps.improve_pivots(tile, pivots, sums):
                                    may_retry = False
                                    continue
                            break
                        steps.keep_sums(
                            tile, pivots, sums, moved(partials, chunk * job.chunk_pitch)
                        )

            if phases & SOLVE:
                if reduces:
                    steps.merge_chunks(merge, channels, chunks, partials, job.chunk_pitch)
                results = locate(job.results, arguments, job.field)
                steps.solve_group(
                    solve,
                    rounded,
                    settings,
                    first,
                    channels,
                    partials,
                    given,
                    results,
                    coefficients,
                )

            if maps:  # noqa: SIM102
                if phases & MAP:
                    outputs = locate(job.outputs, arguments, job.field)
                    if interleaves:
                        room = moved(scratch.column_coefficients, own)
                        coefficients = steps.to_columns(tiling, channels, coefficients, room)
                    for chunk in range(first_chunk + at_once - 1, first_chunk - 1, -1):
                        tile = tile_at(tiling, is_planar, group, chunk)
                        sweep(apply, tile, map_depth, (function, inputs, outputs, coefficients))

    job = types.CPointer(record(Job, job_types(operation, element, present)))
    arguments = types.CPointer(record(Settings, [types.float64] * len(Settings._fields)))
    signature = types.void(job, arguments, types.intc, types.intc)
    layout = "planar" if is_planar else "interleaved"
    name = "_".join([operation.name, element, layout, "".join("01"[flag] for flag in present)])
    return cached(functools.partial(cfunc, signature), kernel, name, error_model="numpy")
