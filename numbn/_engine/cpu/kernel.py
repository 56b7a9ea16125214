"""The one CPU kernel, compiled on first use for an operation, a type and a layout."""

import functools
from typing import Any

from numba import cfunc, types

from ..caching import cached
from ..maths import Operation
from . import interleaved, planar, steps
from .access import fence, load, load_some, locate, moved, past_the_cache, store, store_some
from .job import CALL, MAP, REDUCE, SOLVE, Job, Part, job_types, record
from .tiles import Tile, channels_of, row_by_row, sweep, tile_at
from .vectors import LANES, round_to_float32, round_to_float64


@functools.cache
def compile_kernel(
    operation: Operation, element: str, present: tuple[bool, ...], is_planar: bool
) -> Any:
    # Numba prunes the branches on these constants, and its cache can key on them all.
    terms, merge, _, finds_mean = operation.reduction or (None, None, 0, False)
    function = operation.map and operation.map.function
    solve = operation.solve
    reduces, maps = terms is not None, function is not None
    loops = planar if is_planar else interleaved
    reduce_depth = tuple(range(loops.REDUCE_DEPTHS[len(present) - 1]))
    map_depth = tuple(range(loops.MAP_DEPTH))
    rounded = round_to_float64 if element == "float64" else round_to_float32
    retries = finds_mean and element == "float64"

    def kernel(operands: Any, sizes: Any, _: Any, call: Any) -> None:
        """A ufunc's loop over some parts of a job. Numba inlines the functions inside it."""
        jobs, parts = operands[0]
        job, part, phases = jobs[0], parts[0], sizes[1]
        settings, workspace, handles = call[0]
        tiling, scratch, own = job.tiling, job.scratch, workspace + part.scratch
        chunks = tiling.bands * tiling.pieces
        inputs = locate(job.inputs, handles, job.field)
        given = locate(job.given, handles, job.field)

        def sum_tile(tile: Tile, pivots: Any) -> Any:
            spare, columns = moved(scratch.column_pivots, own), moved(scratch.column_sums, own)
            pivots = loops.to_columns(tiling, tile.channels, pivots, spare)
            steps.clear(columns, tile.channels * tiling.spread * tiling.repeats)
            sweep(loops.reduce, tile, reduce_depth, (terms, inputs, pivots, columns))
            return loops.to_channels(tiling, tile.channels, columns, moved(scratch.sums, own))

        def reduce_chunk(group: int, chunk: int, partials: Any) -> None:
            tile, pivots = tile_at(tiling, is_planar, group, chunk), moved(scratch.pivots, own)
            if finds_mean:
                steps.sample_pivots(inputs, tile, pivots)
            else:
                steps.given_pivots(rounded, given, tile, pivots)
            may_retry = retries
            while True:
                sums = sum_tile(tile, pivots)
                if not (retries and may_retry and steps.improve_pivots(tile, pivots, sums)):
                    break
                may_retry = False
            steps.keep_sums(tile, pivots, sums, moved(partials, chunk * job.chunk_pitch))

        def solve_group(first: int, channels: int, partials: Any, coefficients: Any) -> None:
            if reduces:
                steps.merge_chunks(merge, channels, chunks, partials, job.chunk_pitch)
            results = locate(job.results, handles, job.field)
            for channel in range(0, channels, LANES):
                at, left = first + channel, channels - channel
                sums, values = load(partials, channel), load_some(given, at, left)
                answers, solution = solve(sums, values, settings, rounded)
                store_some(results, at, left, answers)
                store(coefficients, channel, solution)

        def map_tile(tile: Tile, table: Any) -> None:
            outputs = locate(job.outputs, handles, job.field)
            if job.overflows and loops.can_align(tile) and steps.can_stream(inputs, outputs):
                uncached = past_the_cache(inputs), past_the_cache(outputs)
                row_by_row(loops.apply, tile, 0, (function, *uncached, table))
                fence()
            else:
                sweep(loops.apply, tile, map_depth, (function, inputs, outputs, table))

        # Maps go backwards, since what the reduction read last is still in the cache.
        stop = parts[sizes[0] - 1].stop
        for turn in range(part.start, stop):
            task = part.start + stop - 1 - turn if phases == MAP else turn
            group, start = divmod(task * part.chunks, chunks)
            first, channels = channels_of(tiling, group)
            place = workspace + part.tables + group * job.group_pitch
            partials, coefficients = moved(job.partials, place), moved(job.coefficients, place)
            if reduces and phases & REDUCE:
                for chunk in range(start, start + part.chunks):
                    reduce_chunk(group, chunk, partials)
            if phases & SOLVE:
                solve_group(first, channels, partials, coefficients)
            if maps and phases & MAP:
                spare = moved(scratch.column_coefficients, own)
                table = loops.to_columns(tiling, channels, coefficients, spare)
                for chunk in range(start + part.chunks - 1, start - 1, -1):
                    map_tile(tile_at(tiling, is_planar, group, chunk), table)

    job = record(Job, job_types(operation, element, present))
    operands = types.Tuple([types.CPointer(job), types.CPointer(record(Part))])
    signature = types.void(*map(types.CPointer, (operands, types.intp, types.intp, CALL)))
    layout = "planar" if is_planar else "interleaved"
    name = "_".join([operation.name, element, layout, "".join("01"[flag] for flag in present)])
    return cached(functools.partial(cfunc, signature), kernel, name, error_model="numpy")
