"""Running a kernel's parts on Numba's threads, where that is safe."""

import ctypes
import functools
import os
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..caching import cached
from .job import SOLVE

# The elements, read or written, that make it worth waking one more thread.
GRAIN = 1 << 16
_WORKQUEUE_GRAIN = 1 << 20  # its launches cost 25 times as much

# What numba.get_num_threads and set_num_threads call. Code that uses those cannot be cached.
_get_team = types.ExternalFunction("get_num_threads", types.intp())
_set_team = types.ExternalFunction("set_num_threads", types.void(types.intc))


@intrinsic
def _call(typing: Any, kernel: Any, job: Any, arguments: Any, phases: Any, part: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        prototype = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(builder.inttoptr(values[0], prototype.as_pointer()), values[1:])
        return context.get_dummy_value()

    return types.none(*[types.int64] * 3, types.intc, types.intc), emit


@intrinsic
def _start_of(typing: Any, packed: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_helper(builder, packed, values[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(packed), emit


def _launch(
    kernel: int, job: bytes, arguments: bytes, schedule: bytes, parts: int, team: int
) -> None:
    """Kernels come by address, so this is compiled once for them all."""
    job_at, arguments_at = _start_of(job), _start_of(arguments)
    usual_team = _get_team()
    _set_team(team)
    for phases in schedule:
        if phases == SOLVE or team == 1:  # solving is too little work for a launch
            for part in range(parts):
                _call(kernel, job_at, arguments_at, phases, part)
        else:
            for part in numba.prange(parts):
                _call(kernel, job_at, arguments_at, phases, part)
    _set_team(usual_team)


def _thread_count() -> int:
    """Compiled, since asking from Python takes two locks."""
    return _get_team()


class Pool(NamedTuple):
    launch: Any
    thread_count: Any
    grain: int
    size: int


def _one_at_a_time(launch: Any) -> Any:
    """The workqueue aborts the process if two threads launch at once. The later one works alone."""

    def guarded(*arguments: Any) -> None:
        if not _workqueue_turn.acquire(blocking=False):
            return launch(*arguments[:-1], 1)
        try:
            return launch(*arguments)
        finally:
            _workqueue_turn.release()

    return guarded


@functools.cache
def _start() -> Pool:
    # Numba sets OpenMP's thread count as it starts, and PyTorch may share that OpenMP.
    torch = sys.modules.get("torch")
    torch_threads = torch and torch.get_num_threads()
    numba.get_num_threads()
    if torch and torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)

    launch = cached(numba.njit, _launch, "launch", parallel=True, nogil=True)
    thread_count = cached(numba.njit, _thread_count, "thread_count")
    size = numba.config.NUMBA_NUM_THREADS
    if numba.threading_layer() == "workqueue":
        return Pool(_one_at_a_time(launch), thread_count, _WORKQUEUE_GRAIN, size)
    return Pool(launch, thread_count, GRAIN, size)


def pool() -> Pool | None:
    """Numba's threads, started on first use, or None where they cannot be used."""
    return None if _forked_from_threads else _start()


def _is_fork_of_openmp_user() -> bool:
    """Was this module imported after a fork that GNU OpenMP may not have survived?"""
    try:
        ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (AttributeError, OSError):  # not loaded, or not Linux
        return False
    return bool(flags & 0x40)  # PF_FORKNOEXEC


def _after_fork() -> None:
    """Threads do not come through a fork. OpenMP then kills the child, or waits for them."""
    global _forked_from_threads
    _forked_from_threads = bool(_start.cache_info().currsize) or _is_fork_of_openmp_user()


_workqueue_turn = threading.Lock()
_forked_from_threads = _is_fork_of_openmp_user()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
