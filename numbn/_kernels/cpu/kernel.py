"""The one CPU kernel, compiled on first use for an operation, a type and a layout."""

import functools
from typing import Any

from numba import cfunc, types

from ..caching import cached
from ..operations import Operation
from . import interleaved, planar, steps
from .access import fence, load, load_some, locate, moved, past_the_cache, store, store_some
from .job import CALL, FUSED, MAP, REDUCE, SOLVE, Job, Part, job_types, record
from .tiling import Tile, channels_of, row_by_row, sweep, tile_at
from .vectors import LANES, round_to_float32, round_to_float64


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
    reduce, apply, can_align = loops.reduce, loops.apply, loops.can_align
    rounded = round_to_float64 if element == "float64" else round_to_float32
    reduce_depth = tuple(range(loops.REDUCE_DEPTHS[len(present) - 1]))
    map_depth = tuple(range(loops.MAP_DEPTH))
    retries = finds_mean and element == "float64"

    def kernel(operands: Any, sizes: Any, _: Any, call: Any) -> None:
        """A ufunc's loop over some parts of a job. Numba inlines the functions inside it."""
        job, parts, phases = operands[0][0][0], operands[0][1], sizes[1]
        settings, workspace, handles = call[0]
        tiling, scratch, chunks = job.tiling, job.scratch, job.tiling.bands * job.tiling.pieces
        inputs, given = (
            locate(job.inputs, handles, job.field),
            locate(job.given, handles, job.field),
        )
        own = workspace + parts[0].scratch

        def sum_tile(tile: Tile, pivots: Any) -> Any:
            columns = moved(scratch.column_sums, own)
            steps.clear(columns, tile.channels * tiling.spread * tiling.repeats)
            if interleaves:
                spare = moved(scratch.column_pivots, own)
                pivots = steps.to_columns(tiling, tile.channels, pivots, spare)
            sweep(reduce, tile, reduce_depth, (terms, inputs, pivots, columns))
            return steps.to_channels(tiling, tile.channels, columns, moved(scratch.sums, own))

        def reduce_chunk(group: int, chunk: int, partials: Any) -> None:
            tile, pivots = tile_at(tiling, is_planar, group, chunk), moved(scratch.pivots, own)
            if finds_mean:
                steps.sample_pivots(inputs, tile, pivots)
            else:
                steps.given_pivots(rounded, given, tile, pivots)
            may_retry = retries
            while True:
                sums = sum_tile(tile, pivots)
                if retries and may_retry and steps.improve_pivots(tile, pivots, sums):
                    may_retry = False
                    continue
                break
            steps.keep_sums(tile, pivots, sums, moved(partials, chunk * job.chunk_pitch))

        def solve_group(group: int, partials: Any, coefficients: Any) -> None:
            first, channels = channels_of(tiling, group)
            if reduces:
                steps.merge_chunks(merge, channels, chunks, partials, job.chunk_pitch)
            results = locate(job.results, handles, job.field)
            for channel in range(0, channels, LANES):
                at, left = first + channel, channels - channel
                known = load(partials, channel), load_some(given, at, left)
                answers, solution = solve(known[0], known[1], settings, rounded)
                store_some(results, at, left, answers)
                store(coefficients, channel, solution)

        def map_chunks(group: int, start: int, stop: int, coefficients: Any) -> None:
            outputs = locate(job.outputs, handles, job.field)
            streams = job.overflows and steps.can_stream(inputs, outputs)
            if interleaves:
                spare, channels = (
                    moved(scratch.column_coefficients, own),
                    channels_of(tiling, group)[1],
                )
                coefficients = steps.to_columns(tiling, channels, coefficients, spare)
            for chunk in range(stop - 1, start - 1, -1):
                tile = tile_at(tiling, is_planar, group, chunk)
                if streams and can_align(tile):
                    uncached = past_the_cache(inputs), past_the_cache(outputs)
                    row_by_row(apply, tile, 0, (function, *uncached, coefficients))
                    fence()
                else:
                    sweep(apply, tile, map_depth, (function, inputs, outputs, coefficients))

        at_once = chunks if phases in (FUSED, SOLVE) else 1
        start, stop = parts[0].start, parts[sizes[0] - 1].stop
        for turn in range(start, stop):
            # Maps go backwards, since what the reduction read last is still in the cache.
            task = start + stop - 1 - turn if phases == MAP else turn
            group, chunk = task * at_once // chunks, task * at_once % chunks
            place = own if phases >= SOLVE | MAP else workspace + group * job.group_pitch
            partials, coefficients = moved(job.partials, place), moved(job.coefficients, place)
            if reduces and phases & REDUCE:
                for each in range(chunk, chunk + at_once):
                    reduce_chunk(group, each, partials)
            if phases & SOLVE:
                solve_group(group, partials, coefficients)
            if maps and phases & MAP:
                map_chunks(group, chunk, chunk + at_once, coefficients)

    job = record(Job, job_types(operation, element, present))
    operands = types.Tuple([types.CPointer(job), types.CPointer(record(Part))])
    signature = types.void(*map(types.CPointer, (operands, types.intp, types.intp, CALL)))
    layout = "planar" if is_planar else "interleaved"
    name = "_".join([operation.name, element, layout, "".join("01"[flag] for flag in present)])
    return cached(functools.partial(cfunc, signature), kernel, name, error_model="numpy")
