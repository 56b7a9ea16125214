"""A schedule in the form that compiled code runs, so that a call leaves Python only once."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from ..maths import Settings
from .job import Call, Part
from .native import builtin, call_at, on_the_stack, peek
from .scheduling import Schedule

_PART_BYTES = 8 * len(Part._fields)
_allocate = types.ExternalFunction("PyMem_RawMalloc", types.intp(types.intp))
_free = types.ExternalFunction("PyMem_RawFree", types.void(types.intp))


def bind(kernel: Any, schedule: Schedule, parallel_for: int) -> Callable[..., None]:
    """A function of where the handles lie, and the settings, that does the work."""
    words = [kernel.address, parallel_for, schedule.workspace, len(schedule.launches)]
    for phases, parts in schedule.launches:
        words += schedule.job.ctypes.data, parts.ctypes.data, len(parts), phases
    program = np.array(words, np.int64)
    run = functools.partial(_compiled(), program.ctypes.data)
    vars(run)["owned"] = kernel, schedule, program  # it passes only their addresses
    return run


def _run(words: int, handles: int, eps: float, decay: float, ddof: float) -> None:
    """Each launch is a ufunc loop over the parts, with the job broadcast to them all."""
    kernel, parallel_for, workspace = peek(words), peek(words + 8), peek(words + 16)
    memory = _allocate(workspace + 64)
    if not memory:
        raise MemoryError("there is no room for numbn's workspace")
    call = on_the_stack(Call(Settings(eps, decay, ddof), memory + 63 & -64, handles))
    steps = on_the_stack((0, _PART_BYTES))
    for launch in range(peek(words + 24)):
        operands = words + 32 + 32 * launch
        sizes = operands + 16
        if peek(sizes) == 1:
            call_at(kernel, (operands, sizes, steps, call))
        else:  # with one inner size, two operands, and a thread for each part
            call_at(parallel_for, (kernel, operands, sizes, steps, call, 1, 2, peek(sizes)))
    _free(memory)


@functools.cache
def _compiled() -> Callable[..., None]:
    return builtin(_run, types.void(*[types.intp] * 2, *[types.float64] * 3), nogil=True)
