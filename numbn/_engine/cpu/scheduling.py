"""Sharing work among threads and launches, and laying out its workspace."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..maths import Work, absent_value
from . import tiling
from .job import MAP, REDUCE, SOLVE, Part, job_types, variant_of
from .memory import Parameters


class Schedule(NamedTuple):
    job: np.ndarray
    workspace: int  # bytes
    launches: list[tuple[int, np.ndarray]]  # the phases of each, and a Part for each thread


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

    # The Job, field by field.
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
