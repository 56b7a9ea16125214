"""Calling a kernel, on as many threads as the work is worth."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba

from ..maths import Work
from . import job, ndarrays, program, threads, tiling
from .kernel import compile_kernel
from .scheduling import schedule


class Launcher:
    """Runs one piece of work, again and again. A small batch takes less time than these lines.

    Args:
        address: Where an array's data is. By default the arrays are NumPy's.
        thread_count: How many threads to use. By default that is Numba's setting.
    """

    def __init__(
        self,
        work: Work,
        address: Callable[[Any], int] | None = None,
        thread_count: Callable[[], int] | None = None,
    ) -> None:
        operation, _, present = variant = job.variant_of(work)
        kernel = compile_kernel(*variant, tiling.is_planar(work.outer, work.inner))
        self._address, self._thread_count = address, thread_count
        field = 0 if address else ndarrays.DATA
        self._on = functools.cache(functools.partial(_bind, kernel, work, field))

        passes = 2 if operation.reduction and operation.map else 1
        streams = passes * sum(present) + operation.outputs
        self._traffic = work.outer * work.channels * work.inner * streams
        is_small = self._traffic < 2 * threads.GRAIN or numba.config.NUMBA_NUM_THREADS == 1
        self._run = self._on(1, 1) if is_small else self._share

    def launch(self, arrays: tuple[Any, ...], settings: Sequence[float]) -> None:
        if address := self._address:
            addresses = array.array("q", [0 if each is None else address(each) for each in arrays])
            self._run(addresses.buffer_info()[0], *settings)
        else:
            self._run(id(arrays) + ndarrays.ITEMS, *settings)

    def _share(self, *arguments: float) -> None:
        wanted = self._thread_count() if self._thread_count else 0
        if wanted == 1 or not (pool := threads.pool()):
            return self._on(1, 1)(*arguments)
        usual = pool.thread_count()
        team = min(wanted, pool.size) or usual  # OpenMP is slow to change a team's size
        busy = min(team, self._traffic // pool.grain)
        if busy < 2 or (pool.turn and not pool.turn.acquire(blocking=False)):
            return self._on(1, 1)(*arguments)
        try:
            return self._on(busy, team)(*arguments)
        finally:
            if pool.turn:
                pool.turn.release()
            if team != usual:  # a launch makes its team's size the setting
                pool.set_thread_count(usual)


def _bind(kernel: Any, work: Work, field: int, busy: int, team: int) -> Callable[..., None]:
    pool = threads.pool() if team > 1 else None
    return program.bind(kernel, schedule(work, field, busy, team), pool.parallel_for if pool else 0)
