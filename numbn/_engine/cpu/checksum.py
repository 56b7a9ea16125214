"""A checksum, to notice that an array has changed between a forward pass and its gradients."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from . import threads
from .compiling import compiled, entry, njit
from .passing import Borrowed
from .threads import Machine, in_parallel

_BYTES, _MACHINE = Borrowed(1), numba.typeof(Machine())


@njit
def _sum_share(thread: int, count: int, job: Any) -> None:
    """Each word is mixed with its position, so that values which swap places show too."""
    words, totals = job
    total = np.uint32(0)
    for at in range(
        np.uintp(words.size * thread // count), np.uintp(words.size * (thread + 1) // count)
    ):
        mixed = np.uint32(
            (words[at] ^ np.uint32(at) * np.uint32(0x9E3779B1)) * np.uint32(0x85EBCA6B)
        )
        total = np.uint32(total + (mixed ^ mixed >> np.uint32(15)) * np.uint32(0xC2B2AE35))
    totals[thread] = total


@entry
def _checksum(memory: np.ndarray, machine: Machine) -> int:
    whole, totals = memory.size // 4 * 4, np.empty(machine.threads, np.uint32)
    in_parallel(_sum_share, (memory[:whole].view(np.uint32), totals), machine, machine.threads)
    total = 0
    for thread in range(machine.threads):
        total += totals[thread]
    for at in range(whole, memory.size):
        total += memory[at] << 8 * (at - whole)
    return total & 0xFFFFFFFF


def checksum(address: int, nbytes: int, thread_count: Callable[[], int] = int) -> int:
    """32 bits that depend on every byte of some memory. A change to one word always shows."""
    function = compiled(_checksum, _BYTES, _MACHINE).entry_point

    def run(count: int, launch: int) -> int:
        return function((address, 1, nbytes), Machine(count, launch))

    return threads.share(run, nbytes // 4, thread_count)
