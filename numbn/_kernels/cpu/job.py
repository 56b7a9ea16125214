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
FUSED = REDUCE | SOLVE | MAP

# A call's arguments are words: the Settings, then a handle on the workspace and on each array.
WORKSPACE = len(Settings._fields)

# An ndarray's handle is its `id`, and its data pointer lies this far in, as NumPy's C API fixes.
# Kernels read it from there, since `.ctypes.data` would take longer than a small batch does.
NUMPY_DATA = object.__basicsize__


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
    parts: Any
    field: Any  # how far into an array's handle its address lies; 0 if the handle is the address
    inputs: Any  # here and in the next three, arrays go by their place in the arguments
    outputs: Any
    given: Any
    results: Any
    scratch: Any  # here and in the next two, tables go by their offset in the workspace
    partials: Any  # the sums of each chunk of a group
    coefficients: Any
    part_pitch: Any  # the bytes from one thread's scratch to the next
    group_pitch: Any  # likewise for a group's partials and coefficients
    chunk_pitch: Any


class Schedule(NamedTuple):
    job: bytes
    workspace: int  # words
    phases: bytes  # one launch for each


def record(cls: Any, members: Any) -> Any:
    return types.BaseTuple.from_types(list(members), cls)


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
        tiling=record(tiling.Tiling, [word] * len(tiling.Tiling._fields)),
        parts=word,
        field=word,
        inputs=inputs,
        outputs=Streams(element, (True,) * operation.outputs),
        given=Parameters(len(operation.given)),
        results=Parameters(operation.results + operation.updated),
        scratch=record(Scratch, (pivots, sums, pivots, sums, coefficients)),
        partials=Table(types.float64, terms and 2 + terms),
        coefficients=coefficients,
        part_pitch=word,
        group_pitch=word,
        chunk_pitch=word,
    )


def schedule(work: Work, field: int, parts: int) -> Schedule:
    """The work, shared among `parts` threads."""
    operation, tables = work.operation, job_types(*variant_of(work))
    reduces = operation.reduction is not None
    tiles = tiling.choose(work.outer, work.channels, work.inner, parts, reduces)
    phases = [FUSED]
    if not tiling.is_fused(tiles, parts):
        phases = [REDUCE] * reduces + [SOLVE] + [MAP] * bool(operation.map)

    # The workspace: every thread's scratch, then the partials and coefficients of the groups.
    size, columns = tiles.group_size, tiles.group_size * tiles.spread * tiles.repeats
    scratch, part_pitch = [], 0
    for table, length in zip(tables.scratch, [size] * 2 + [columns] * 3, strict=True):
        scratch.append(part_pitch)
        part_pitch += table.nbytes(length)
    chunk_pitch = tables.partials.nbytes(size)
    partials = parts * part_pitch
    coefficients = partials + tiles.bands * tiles.pieces * chunk_pitch
    group_pitch = coefficients - partials + tables.coefficients.nbytes(size)
    places = parts if phases == [FUSED] else tiles.groups
    nbytes = partials + places * group_pitch + 64  # with room to start at a cache line

    offsets = *scratch, partials, coefficients, part_pitch, group_pitch, chunk_pitch
    job = np.array([*tiles, parts, field, *_array_words(work), *offsets], np.int64)
    return Schedule(job.tobytes(), nbytes // 8, bytes(phases))


def _array_words(work: Work) -> list[int]:
    """The Job's inputs, outputs, given and results. An absent array points at the workspace."""
    operation, places = work.operation, itertools.count(WORKSPACE + 1)

    def take(dtypes: Sequence[Any]) -> list[int]:
        return [WORKSPACE if d is None else at for d, at in zip(dtypes, places, strict=False)]

    def kinds(dtypes: Sequence[Any], absent: Sequence[float]) -> list[int]:
        pairs = zip(dtypes, absent, strict=True)
        return [Parameters.KINDS.index(value if d is None else d.name) for d, value in pairs]

    inputs, given = take(work.inputs), take(work.given)
    outputs = take(work.inputs[:1] * operation.outputs)
    results = take(work.results[: operation.results]) + given[len(given) - operation.updated :]
    given += kinds(work.given, [absent_value(name) for name in operation.given])
    results += kinds(work.results, [0.0] * len(results))
    return inputs + outputs + given + results
