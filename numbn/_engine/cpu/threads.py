"""Running a kernel on Numba's threads, where that is safe.

A kernel has the form of a ufunc's inner loop, and the pool runs it as it does a parallel ufunc's.
A `prange` around it would do as well, but take two seconds to compile and longer to launch.
"""

import ctypes
import functools
import os
import sys
import threading
from pathlib import Path

import numba
from llvmlite.binding import address_of_symbol

# The elements, read or written, that make it worth waking one more thread.
GRAIN = 150_000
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

        # `numba.get_num_threads` is this behind two locks.
        self.thread_count = ctypes.PYFUNCTYPE(ctypes.c_int)(address_of_symbol("get_num_threads"))
        self.set_thread_count = ctypes.PYFUNCTYPE(None, ctypes.c_int)(
            address_of_symbol("set_num_threads")
        )
        self.parallel_for: int = address_of_symbol("numba_parallel_for")
        self.size = numba.config.NUMBA_NUM_THREADS
        is_workqueue = numba.threading_layer() == "workqueue"
        self.grain = _WORKQUEUE_GRAIN if is_workqueue else GRAIN
        self.turn = _workqueue_turn if is_workqueue else None


_start = functools.cache(Pool)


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


_forked_from_threads = _is_fork_of_openmp_user()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
