"""What a kernel is told, and the Numba types that it reads that as."""

import functools
from typing import Any, NamedTuple

from numba import types

from ..maths import Operation, Settings, Work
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
