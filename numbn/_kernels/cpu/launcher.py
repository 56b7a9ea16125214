"""Calling a kernel, on as many threads as the work is worth."""

import array
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from ..operations import Work
from . import job, ndarrays, threads, tiling
from .kernel import compile_kernel

Run = Callable[[Sequence[float], int], None]  # (settings, where the handles lie)

_INNER_SIZES, _OPERANDS = ctypes.c_size_t(1), ctypes.c_size_t(2)  # the phases; a job and its parts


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
        kernel = compile_kernel(*variant, tiling.is_planar(work.outer, work.inner)).address
        self._address, self._thread_count = address, thread_count
        field = 0 if address else ndarrays.DATA
        self._on = functools.cache(functools.partial(_prepare, kernel, work, field))

        passes = 2 if operation.reduction and operation.map else 1
        streams = passes * sum(present) + operation.outputs
        self._traffic = work.outer * work.channels * work.inner * streams
        is_small = self._traffic < 2 * threads.GRAIN or numba.config.NUMBA_NUM_THREADS == 1
        self._run = self._on(1, 1) if is_small else self._share

    def launch(self, arrays: tuple[Any, ...], settings: Sequence[float]) -> None:
        if address := self._address:
            addresses = array.array("q", [0 if each is None else address(each) for each in arrays])
            self._run(settings, addresses.buffer_info()[0])
        else:
            self._run(settings, id(arrays) + ndarrays.ITEMS)

    def _share(self, settings: Sequence[float], handles: int) -> None:
        wanted = self._thread_count() if self._thread_count else 0
        if wanted == 1 or not (pool := threads.pool()):
            return self._on(1, 1)(settings, handles)
        usual = pool.thread_count()
        team = min(wanted, pool.size) or usual  # OpenMP is slow to change a team's size
        busy = min(team, self._traffic // pool.grain)
        if busy < 2 or (pool.turn and not pool.turn.acquire(blocking=False)):
            return self._on(1, 1)(settings, handles)
        try:
            return self._on(busy, team)(settings, handles)
        finally:
            if pool.turn:
                pool.turn.release()
            if team != usual:  # a launch makes its team's size the setting
                pool.set_thread_count(usual)


def _prepare(kernel: int, work: Work, field: int, busy: int, team: int) -> Run:
    schedule = job.schedule(work, field, busy, team)
    launches = [_bind(kernel, schedule.job, *launch) for launch in schedule.launches]

    def run(settings: Sequence[float], handles: int) -> None:
        workspace = np.empty(schedule.workspace)
        call = job.pack_call(*settings, id(workspace), handles)
        for launch in launches:
            launch(call)

    return run


def _bind(kernel: int, words: np.ndarray, phases: int, parts: np.ndarray) -> Callable[..., None]:
    """A ufunc loop over the parts, with the job broadcast to them all."""
    loop = [words.ctypes.data, parts.ctypes.data], [len(parts), phases], [0, parts.strides[0]]
    operands, sizes, steps = (np.array(each, np.int64).tobytes() for each in loop)
    if len(parts) == 1:
        return functools.partial(threads.without_gil(kernel), operands, sizes, steps)
    pool, pointer, team = threads.pool(), ctypes.c_void_p(kernel), len(parts)
    assert pool
    return lambda call: pool.parallel_for(
        pointer, operands, sizes, steps, call, _INNER_SIZES, _OPERANDS, team
    )
