"""The one CPU kernel, compiled on first use for an operation, a type and a layout."""

import ctypes
import functools
from typing import Any, NamedTuple

from numba import cfunc, types

from ..caching import cached
from ..formulas import Settings
from ..operations import Operation
from . import interleaved, planar, steps
from .memory import Parameters, Streams, Table, address, locate, moved
from .tiling import Tiling, channels_of, share, tile_at
from .vectors import round_to_float32, round_to_float64

REDUCE, SOLVE, MAP = 1, 2, 4  # the phases; a call does any set of them

# kernel(job, arguments, phases, part). `arguments` is the Settings, then a handle on each array.
Prototype = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


class Scratch(NamedTuple):
    """The tables that each thread has to itself."""

    pivots: Any
    sums: Any
    column_pivots: Any
    column_sums: Any
    column_coefficients: Any


class Job(NamedTuple):
    """All that stays the same from call to call. The kernel reads it as packed 64-bit words."""

    tiling: Any
    parts: Any
    field: Any  # see `address`
    workspace: Any  # here and in the next four, arrays go by their number in the arguments
    inputs: Any
    outputs: Any
    given: Any
    results: Any
    scratch: Any  # here and in the next two, tables go by their offset in the workspace
    partials: Any  # the sums of each chunk of a group
    coefficients: Any
    part_pitch: Any  # the bytes from one thread's scratch to the next
    group_pitch: Any  # likewise for a group's partials and coefficients
    chunk_pitch: Any


def _record(cls: Any, members: Any) -> Any:
    return types.BaseTuple.from_types(list(members), cls)


@functools.cache
def job_types(operation: Operation, element: str, present: tuple[bool, ...]) -> Job:
    """The Numba type of each member of the Job."""
    word, inputs = types.int64, Streams(element, present)
    terms = operation.reduction.size if operation.reduction else 0
    pivots, sums = Table(types.float64, min(terms, 1)), Table(types.float64, terms)
    coefficients = Table(inputs.working, operation.map.coefficients if operation.map else 0)
    return Job(
        tiling=_record(Tiling, [word] * len(Tiling._fields)),
        parts=word,
        field=word,
        workspace=word,
        inputs=inputs,
        outputs=Streams(element, (True,) * operation.outputs),
        given=Parameters(len(operation.given)),
        results=Parameters(operation.results + operation.updated),
        scratch=_record(Scratch, (pivots, sums, pivots, sums, coefficients)),
        partials=Table(types.float64, terms and 2 + terms),
        coefficients=coefficients,
        part_pitch=word,
        group_pitch=word,
        chunk_pitch=word,
    )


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
    retries = finds_mean and element == "float64"

    def kernel(job_pointer: Any, arguments: Any, phases: int, part: int) -> None:
        job, settings = job_pointer[0], arguments[0]
        tiling, scratch = job.tiling, job.scratch
        inputs = locate(job.inputs, arguments, job.field)
        given = locate(job.given, arguments, job.field)
        workspace = (address(job.workspace, arguments, job.field) + 63) & -64
        own = workspace + part * job.part_pitch

        chunks = tiling.bands * tiling.pieces
        at_once = chunks if phases & SOLVE else 1  # solving needs a whole group
        start, stop = share(tiling.groups * chunks // at_once, part, job.parts)
        for task in range(start, stop):
            group, first_chunk = divmod(task * at_once, chunks)
            first, channels = channels_of(tiling, group)
            fused = phases == REDUCE | SOLVE | MAP  # then a thread's groups can share one place
            place = workspace + (part if fused else group) * job.group_pitch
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
                            reduce(terms, inputs, tile, loop_pivots, columns)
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
                    for chunk in range(first_chunk, first_chunk + at_once):
                        tile = tile_at(tiling, is_planar, group, chunk)
                        apply(function, inputs, outputs, tile, coefficients)

    job = types.CPointer(_record(Job, job_types(operation, element, present)))
    arguments = types.CPointer(_record(Settings, [types.float64] * len(Settings._fields)))
    signature = types.void(job, arguments, types.int64, types.int64)
    layout = "planar" if is_planar else "interleaved"
    name = "_".join([operation.name, element, layout, "".join("01"[flag] for flag in present)])
    return cached(functools.partial(cfunc, signature), kernel, name, error_model="numpy")
