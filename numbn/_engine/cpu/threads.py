"""Running a kernel on Numba's threads, where that is safe.

A kernel has the form of a ufunc's inner loop, and the pool runs it as it does a parallel ufunc's.
That way in is not documented. So it is used only with a Numba that is known to have it, and
after a trial. Elsewhere a `prange` serves, which takes seconds to compile and longer to launch.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite.binding import address_of_symbol

from .native import Address, c_function, call_at, on_the_stack, peek

_KNOWN_NUMBAS = {(0, 68)}

# The elements, read or written, that make it worth waking one more thread.
GRAIN = 64_000
_WORKQUEUE_GRAIN = 1 << 20  # its launches cost far more

_workqueue_turn = threading.Lock()  # it aborts the process if two threads launch at once


class Pool:
    """Numba's threads, through the functions that its compiled code calls."""

    def __init__(self) -> None:
        # Numba sets OpenMP's thread count as it starts, and PyTorch may share that OpenMP.
        torch = sys.modules.get("torch")
        torch_threads = torch and torch.get_num_threads()
        numba.get_num_threads()
        if torch and torch.get_num_threads() != torch_threads:
            torch.set_num_threads(torch_threads)

        self.thread_count: Callable[[], int] = numba.get_num_threads
        self.set_thread_count: Callable[[int], None] = numba.set_num_threads
        if self._can_call_directly():
            self.parallel_for: Address = address_of_symbol("numba_parallel_for")
        else:
            signature = numba.int64(*[numba.int64] * 8)
            self._kernel = c_function(_through_prange, signature, parallel=True, _nrt=True)
            self.parallel_for = self._kernel.address
        self.size = numba.config.NUMBA_NUM_THREADS
        is_workqueue = numba.threading_layer() == "workqueue"
        self.grain = _WORKQUEUE_GRAIN if is_workqueue else GRAIN
        self.turn = _workqueue_turn if is_workqueue else None

    def _can_call_directly(self) -> bool:
        names = "numba_parallel_for", "get_num_threads", "set_num_threads"
        parallel_for, get, set = addresses = [address_of_symbol(name) for name in names]
        if numba.version_info.short not in _KNOWN_NUMBAS or not all(addresses):
            return False
        # `numba.get_num_threads` is this behind two locks.
        thread_count = ctypes.PYFUNCTYPE(ctypes.c_int)(get)
        with _workqueue_turn:
            if thread_count() != numba.get_num_threads() or not _shares_rightly(parallel_for):
                return False
        self.thread_count = thread_count
        self.set_thread_count = ctypes.PYFUNCTYPE(None, ctypes.c_int)(set)
        return True


def _shares_rightly(parallel_for: Address) -> bool:
    """Does a loop get each element of its second operand once, and all else as it was passed?"""
    team, words = numba.get_num_threads(), ctypes.POINTER(ctypes.c_ssize_t)
    seen: list[tuple[int, int, int]] = []

    @ctypes.CFUNCTYPE(None, words, words, words, ctypes.c_ssize_t)
    def loop(operands: Any, sizes: Any, _: Any, data: int) -> None:
        seen.extend((operands[0], operands[1] + 8 * n, data) for n in range(min(sizes[0], team)))

    arrays = np.array([[7, 1000], [team, 0], [0, 8]], np.intp)  # operands, sizes and strides
    launch = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 8)(parallel_for)
    launch(ctypes.cast(loop, ctypes.c_void_p), *(row.ctypes.data for row in arrays), 42, 1, 2, team)
    return sorted(seen) == [(7, 1000 + 8 * n, 42) for n in range(team)]


def _through_prange(
    loop: Address,
    operands: Address,
    sizes: Address,
    strides: Address,
    data: Address,
    inner_sizes: int,
    operand_count: int,
    team: int,
) -> int:
    """`numba_parallel_for`, for two operands of which the first is broadcast."""
    for part in numba.prange(peek(sizes)):
        own = peek(operands), peek(operands + 8) + np.int64(part) * peek(strides + 8)
        call_at(loop, (on_the_stack(own), on_the_stack((1, 0)), strides, data))
    return 0


_start = functools.cache(Pool)


def pool() -> Pool | None:
    """Numba's threads, started on first use, or None where they cannot be used."""
    return None if _forked_from_threads else _start()


def share(
    on: Callable[..., Callable[..., bool]], traffic: int, wanted: int, *arguments: Any
) -> bool:
    """Call `on(busy, team, parallel_for)(*arguments)`, or for one thread `on()(*arguments)`.

    `wanted` is how many threads there may be. With 0, that is Numba's setting.
    """
    if wanted == 1 or not (threads := pool()):
        return on()(*arguments)
    usual = threads.thread_count()
    team = min(wanted, threads.size) or usual  # OpenMP is slow to change a team's size
    busy = min(team, traffic // threads.grain)
    if busy < 2 or (threads.turn and not threads.turn.acquire(blocking=False)):
        return on()(*arguments)
    try:
        return on(busy, team, threads.parallel_for)(*arguments)
    finally:
        if threads.turn:
            threads.turn.release()
        if team != usual:  # a launch makes its team's size the setting
            threads.set_thread_count(usual)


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
