"""The two compiled functions that every operation shares: one runs a call, and one a thread's part.

Both only follow a `Program`, which `scheduling` writes, so that a call leaves Python just once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types

from ..work import MOST_SETTINGS
from .native import Address, builtin, c_function, call_at, on_the_stack, peek, poke, record_at
from .steps import Place
from .tiling import CACHE_LINE


class Program(NamedTuple):
    worker: Address  # `_work`
    parallel_for: Address
    workspace: int  # bytes
    slots: int
    field: int  # how far into an array's handle its address lies; 0 if the handle is the address
    absent: Address  # the handle that stands for no array
    launches: Address
    length: int


class Launch(NamedTuple):
    """It starts with what a ufunc's loop takes: two operands, then their size and an inner one."""

    job: Address
    parts: Address
    length: int
    unused: int = 0


class Job(NamedTuple):
    """A task is a group of channels with all of its chunks, or with just one."""

    stages: Address
    length: int
    chunks: int  # of a group
    per_task: int
    is_backwards: int
    channels: int
    group_size: int
    group_pitch: int  # the bytes from one group's tables to the next one's


class Part(NamedTuple):
    """One thread's share of a job."""

    start: int  # the range of its tasks
    stop: int
    scratch: int  # where that is in the workspace
    tables: int  # likewise for the first group's


class Stage(NamedTuple):
    calls: Address
    length: int
    order: int  # as in `stages.Steps`


class Call(NamedTuple):
    function: Address
    record: Address


_PART_BYTES = 8 * len(Part._fields)
_allocate = types.ExternalFunction("PyMem_RawMalloc", types.intp(types.intp))
_free = types.ExternalFunction("PyMem_RawFree", types.void(types.intp))


def _work(operands: Address, sizes: Address, _: Address, workspace: Address) -> int:
    """A ufunc's loop over some parts of a job."""
    job, parts = record_at(Job, peek(operands), 0), peek(operands + 8)
    start, _, scratch, tables = record_at(Part, parts, 0)
    stop = record_at(Part, parts, peek(sizes) - 1).stop
    for turn in range(stop - start):
        task = (stop - 1 - turn if job.is_backwards else start + turn) * job.per_task
        group, own = task // job.chunks, workspace + scratch
        lowest, first = task - group * job.chunks, group * job.group_size
        channels = min(job.group_size, job.channels - first)
        home = workspace + tables + group * job.group_pitch
        for number in range(job.length):
            calls, count, order = record_at(Stage, job.stages, number)
            for each in range(job.per_task if order else 1):
                chunk = lowest + (job.per_task - 1 - each if order < 0 else each)
                place = on_the_stack(Place(0, workspace, own, home, first, channels, chunk))
                for index in range(count):
                    function, record = record_at(Call, calls, index)
                    if call_at(function, (record, place)):
                        break
    return 0


def _run(address: Address, handles: Address, settings: tuple[float, ...]) -> bool:
    """Each launch is a ufunc loop over its parts. False means that memory is short."""
    program = record_at(Program, address, 0)
    worker, parallel_for, nbytes, slots, field, absent, launches, count = program
    memory = _allocate(nbytes + CACHE_LINE)
    if not memory:
        return False
    workspace = memory + -memory % CACHE_LINE
    poke(workspace, settings)
    for slot in range(slots):
        handle = peek(handles + 8 * slot)
        is_array = field and handle != absent
        poke(workspace + 8 * (MOST_SETTINGS + slot), peek(handle + field) if is_array else handle)

    strides = on_the_stack((0, _PART_BYTES))
    for number in range(count):
        launch = record_at(Launch, launches, number)
        operands = on_the_stack(launch)
        sizes = operands + 16
        if launch.length == 1:
            call_at(worker, (operands, sizes, strides, workspace))
        else:  # with one inner size, two operands, and a thread for each part
            call_at(
                parallel_for, (worker, operands, sizes, strides, workspace, 1, 2, launch.length)
            )
    _free(memory)
    return True


@functools.cache
def worker() -> Any:
    return c_function(_work, types.int64(*[types.int64] * 4))


@functools.cache
def runner() -> Callable[..., bool]:
    """A function of a program's address, that of the arrays' handles, and the settings."""
    settings = types.UniTuple(types.float64, MOST_SETTINGS)
    return builtin(_run, types.boolean(types.intp, types.intp, settings), nogil=True)
