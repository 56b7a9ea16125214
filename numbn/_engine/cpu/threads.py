"""Running a kernel on Numba's threads, where that is safe and worth it.

A `prange` takes seconds to compile. So there is only one, in `_launch`, which calls any compiled
function by its address. It is compiled when a call is first large enough to need threads.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..caching import cached
from ..symbols import Builder, Value
from . import caches
from .vectors import INT64

# The elements, read or written, that make it worth waking one more thread.
GRAIN = 64_000
_WORKQUEUE_GRAIN = 1 << 20  # its launches cost far more

_workqueue_turn = threading.Lock()  # that layer aborts the process if two threads launch at once


class Machine(NamedTuple):
    """What one call may use of the machine. No result's bits depend on it."""

    threads: int = 1  # that get a share of the work
    launch: int = 0  # the address of `_launch`
    group_bytes: int = 1 << 40  # that a thread can read twice at little cost
    call_bytes: int = 1 << 62  # of all the arrays, from which outputs are written past the cache


def _machine(threads: int, launch: int) -> tuple[int, ...]:
    """A `Machine` as a plain tuple, which is quicker to make."""
    return threads, launch, caches.for_a_group(), caches.for_a_call(threads)


def _call(builder: Builder, address: Value, *words: Value) -> Value:
    prototype = ir.FunctionType(INT64, [INT64] * len(words))
    return builder.call(builder.inttoptr(address, prototype.as_pointer()), words)


@intrinsic
def _call_task(typing: Any, task: Any, thread: Any, threads: Any, job: Any) -> Any:
    return types.int64(*[types.int64] * 4), lambda _, builder, __, words: _call(builder, *words)


def _launch(task: int, threads: int, job: int) -> int:
    """Call `task(thread, threads, job)` on each thread, and return how many calls failed."""
    failures = 0
    for thread in numba.prange(threads):
        failures += _call_task(task, thread, threads, job)
    return failures


@intrinsic
def in_parallel(typing: Any, function: Any, job: Any, machine: Any, threads: Any) -> Any:
    """Call the `@njit` `function(thread, threads, job)` for each `thread` in `range(threads)`."""
    called = typing.resolve_function_type(function, (types.intp, types.intp, job), {})
    compiled = function.dispatcher.overloads[called.args]

    def define_task(context: Any, module: Any) -> Any:
        """The function as a C function, which finds its job at an address."""
        task = ir.Function(
            module, ir.FunctionType(INT64, [INT64] * 3), module.get_unique_name("task")
        )
        task.linkage = "internal"
        builder, (thread, threads, address) = ir.IRBuilder(task.append_basic_block()), task.args
        place = builder.inttoptr(address, context.get_value_type(job).as_pointer())
        arguments = thread, threads, builder.load(place)
        status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, called, arguments)
        builder.ret(builder.zext(status.is_error, INT64))
        return task

    def generate(context: Any, builder: Builder, _: Any, values: Any) -> Value:
        context.add_linking_libs([compiled.library])
        task, threads = define_task(context, builder.module), values[3]
        address = builder.ptrtoint(cgutils.alloca_once_value(builder, values[1]), INT64)
        own = Machine(*cgutils.unpack_tuple(builder, values[2]))
        failures = cgutils.alloca_once(builder, INT64)
        with builder.if_else(builder.icmp_signed(">", threads, INT64(1))) as (shared, alone):
            with shared:
                words = builder.ptrtoint(task, INT64), threads, address
                builder.store(_call(builder, own.launch, *words), failures)
            with alone:
                builder.store(builder.call(task, [INT64(0), INT64(1), address]), failures)
        # Only a check of bounds can fail in a kernel.
        with builder.if_then(cgutils.is_not_null(builder, builder.load(failures)), likely=False):
            context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))
        return context.get_dummy_value()

    return types.none(function, job, machine, types.intp), generate


def _team() -> int:
    """Numba's setting. Asking for it from Python takes locks, and ten times as long."""
    return numba.get_num_threads()


class _Pool(NamedTuple):
    compiled: Any  # `_launch`, which must be kept alive
    launch: int  # its address
    team: Callable[[], int]
    is_workqueue: bool


@functools.cache
def _start() -> _Pool:
    # Numba sets OpenMP's thread count as it starts, and PyTorch may share that OpenMP.
    torch = sys.modules.get("torch")
    torch_threads = torch and torch.get_num_threads()
    numba.get_num_threads()
    if torch and torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)
    jit = functools.partial(numba.cfunc, types.int64(*[types.int64] * 3))
    launch = cached(jit, _launch, "", parallel=True, error_model="numpy")
    team = numba.njit([()])(_team).overloads[()].entry_point  # which Numba cannot cache
    is_workqueue = numba.threading_layer() == "workqueue"
    return _Pool(launch, launch.address, team, is_workqueue)


def share(
    run: Any, arguments: tuple[Any, ...], traffic: int, thread_count: Callable[[], int]
) -> Any:
    """Call `run(*arguments, machine)`, for work that reads and writes `traffic` elements.

    `thread_count` gives how many threads there may be, or 0 for Numba's setting.
    """
    most, wanted = numba.config.NUMBA_NUM_THREADS, thread_count()
    if traffic < 2 * GRAIN or wanted == 1 or most == 1 or _forked_from_threads:
        return run(*arguments, _machine(1, 0))
    _, launch, usual_team, is_workqueue = _start()
    usual = usual_team()
    team = min(wanted, most) or usual  # OpenMP is slow to change its team, which PyTorch shares
    threads = min(team, traffic // (_WORKQUEUE_GRAIN if is_workqueue else GRAIN))
    if threads < 2 or (is_workqueue and not _workqueue_turn.acquire(blocking=False)):
        return run(*arguments, _machine(1, 0))
    try:
        if team != usual:
            numba.set_num_threads(team)
        return run(*arguments, _machine(threads, launch))
    finally:
        if team != usual:
            numba.set_num_threads(usual)
        if is_workqueue:
            _workqueue_turn.release()


def for_compiled_code(traffic: int) -> tuple[int, ...]:
    """The machine for a caller that may itself be inside a `prange`.

    The workqueue layer would abort the process then, so on that layer it gets one thread.
    """
    if numba.config.NUMBA_NUM_THREADS == 1 or _forked_from_threads or _start().is_workqueue:
        return _machine(1, 0)
    return _machine(max(min(_start().team(), traffic // GRAIN), 1), _start().launch)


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


_forked_from_threads = _is_fork_of_openmp_user()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
