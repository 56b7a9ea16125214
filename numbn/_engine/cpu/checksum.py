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
def _stirred(word: np.uint32, shift: int, factor: int) -> np.uint32:
    return np.uint32((word ^ word >> np.uint32(shift)) * np.uint32(factor))


@njit
def _sum_share(thread: int, count: int, job: Any) -> None:
    """Each word is mixed with its position, so that values which swap places show too.

    It takes this many rounds before changes to the same bit of several words, such as their signs,
    no longer tend to cancel.
    """
    words, totals = job
    start, stop = words.size * thread // count, words.size * (thread + 1) // count
    total = np.uint32(0)
    for at in range(np.uintp(start), np.uintp(stop)):
        word = np.uint32(words[at] ^ np.uint32(at) * np.uint32(0x9E3779B1))
        word = _stirred(_stirred(_stirred(word, 16, 0x85EBCA6B), 13, 0xC2B2AE35), 16, 0x27D4EB2F)
        total = np.uint32(total + _stirred(word, 15, 1))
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
    return threads.share(function, ((address, 1, nbytes),), nbytes // 4, thread_count)
