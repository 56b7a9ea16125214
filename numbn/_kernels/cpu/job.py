"""What a kernel is told, as Numba types and as the packed words that they are read from."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from ..formulas import Settings
from ..operations import Operation, Work, absent_value
from . import tiling
from .memory import Parameters, Streams, Table

REDUCE, SOLVE, MAP = 1, 2, 4  # the phases; a launch does any set of them


class Call(NamedTuple):
    """All that changes from call to call."""

    settings: Any
    workspace: Any  # its address, at a cache line
    handles: Any  # where a handle on each array lies


class Part(NamedTuple):
    """One thread's share of a launch."""

    start: Any  # the range of its tasks
    stop: Any
    chunks: Any  # how many of a group's make a task: all, or one
    scratch: Any  # where its scratch is in the workspace
    tables: Any  # likewise for the first group's partials and coefficients


class Scratch(NamedTuple):
    """The tables that each thread has to itself."""

    pivots: Any
    sums: Any
    column_pivots: Any
    column_sums: Any
    column_coefficients: Any


class Job(NamedTuple):
    """All that stays the same from call to call."""

    tiling: Any
    overflows: Any  # are the arrays too large for the cache?
    field: Any  # how far into an array's handle its address lies; 0 if the handle is the address
    inputs: Any  # here and in the next three, arrays go by their place among the handles
    outputs: Any
    given: Any
    results: Any
    scratch: Any  # here and in the next two, tables go by their offset from a Part's
    partials: Any  # the sums of each chunk of a group
    coefficients: Any
    group_pitch: Any  # the bytes from one group's partials and coefficients to the next one's
    chunk_pitch: Any


class Schedule(NamedTuple):
    job: np.ndarray
    workspace: int  # bytes
    launches: list[tuple[int, np.ndarray]]  # the phases of each, and a Part for each thread


def record(cls: Any, members: Any = None) -> Any:
    """The Numba type of a named tuple, by default one of words."""
    return types.BaseTuple.from_types(list(members or [types.int64] * len(cls._fields)), cls)


CALL = record(Call, [record(Settings, [types.float64] * len(Settings._fields)), *[types.int64] * 2])


def variant_of(work: Work) -> tuple[Operation, str, tuple[bool, ...]]:
    """What a kernel is compiled for: the operation, the type, and which inputs are present."""
    return work.operation, str(work.inputs[0]), tuple(dtype is not None for dtype in work.inputs)


@functools.cache
def job_types(operation: Operation, element: str, present: tuple[bool, ...]) -> Job:
    word, inputs = types.int64, Streams(element, present)
    terms = operation.reduction.size if operation.reduction else 0
    pivots, sums = Table(types.float64, min(terms, 1)), Table(types.float64, terms)
    coefficients = Table(inputs.working, operation.map.coefficients if operation.map else 0)
    return Job(
        tiling=record(tiling.Tiling),
        overflows=word,
        field=word,
        inputs=inputs,
        outputs=Streams(element, (True,) * operation.outputs),
        given=Parameters(len(operation.given)),
        results=Parameters(operation.results + operation.updated),
        scratch=record(Scratch, (pivots, sums, pivots, sums, coefficients)),
        partials=Table(types.float64, terms and 2 + terms),
        coefficients=coefficients,
        group_pitch=word,
        chunk_pitch=word,
    )


def schedule(work: Work, field: int, threads: int, team: int) -> Schedule:
    """The work, shared among the first `threads` of a team."""
    operation, tables = work.operation, job_types(*variant_of(work))
    reduces, maps = operation.reduction is not None, operation.map is not None
    tiles = tiling.choose(work.outer, work.channels, work.inner, threads, reduces)
    chunks = tiles.bands * tiles.pieces

    # The phases of each launch, the chunks in a task, and the threads that share the tasks.
    if tiling.is_fused(tiles, threads):
        launches = [(REDUCE | SOLVE | MAP, chunks, team)]
    elif not (reduces or work.results):  # each thread may as well solve for itself
        launches = [(SOLVE | MAP, 1, team)]
    else:  # solving is too little work to share
        launches = [(REDUCE, 1, team)] * reduces + [(SOLVE, chunks, 1)] + [(MAP, 1, team)] * maps

    # The workspace holds each thread's scratch, then partials and coefficients. Each group has its
    # own of those if they must last from launch to launch. If not, each thread has.
    size, columns = tiles.group_size, tiles.group_size * tiles.spread * tiles.repeats
    lengths = zip(tables.scratch, [size] * 2 + [columns] * 3, strict=True)
    *scratch, pitch = itertools.accumulate((table.nbytes(n) for table, n in lengths), initial=0)
    chunk_pitch = tables.partials.nbytes(size)
    room = chunks * chunk_pitch + tables.coefficients.nbytes(size)
    group_pitch, thread_pitch = (room, 0) if len(launches) > 1 else (0, room)
    nbytes = threads * (pitch + thread_pitch) + tiles.groups * group_pitch

    def parts(per_task: int, count: int) -> np.ndarray:
        tasks, busy = tiles.groups * chunks // per_task, min(count, threads)
        ends = [min(tasks * n // busy, tasks) for n in range(count + 1)]
        rows = [
            Part(ends[n], ends[n + 1], per_task, n * pitch, threads * pitch + n * thread_pitch)
            for n in range(count)
        ]
        return np.array(rows, np.int64)

    offsets = *scratch, 0, chunks * chunk_pitch, group_pitch, chunk_pitch
    words = *tiles, _footprint(work) >= tiling.CACHE, field, *_array_words(work), *offsets
    shared = [(phases, parts(per_task, count)) for phases, per_task, count in launches]
    return Schedule(np.array(words, np.int64), nbytes, shared)


def _footprint(work: Work) -> int:
    itemsizes = [dtype.itemsize for dtype in work.inputs if dtype is not None]
    elements = work.outer * work.channels * work.inner
    return elements * itemsizes[0] * (len(itemsizes) + work.operation.outputs)


def _array_words(work: Work) -> list[int]:
    """The Job's inputs, outputs, given and results. An absent array points at x."""
    operation, places = work.operation, itertools.count()

    def take(dtypes: Sequence[Any]) -> list[int]:
        return [0 if d is None else at for d, at in zip(dtypes, places, strict=False)]

    def kinds(dtypes: Sequence[Any], absent: Sequence[float]) -> list[int]:
        pairs = zip(dtypes, absent, strict=True)
        return [Parameters.KINDS.index(value if d is None else d.name) for d, value in pairs]

    inputs, given = take(work.inputs), take(work.given)
    outputs = take(work.inputs[:1] * operation.outputs)
    results = take(work.results[: operation.results]) + given[len(given) - operation.updated :]
    given += kinds(work.given, [absent_value(name) for name in operation.given])
    results += kinds(work.results, [0.0] * len(results))
    return inputs + outputs + given + results
