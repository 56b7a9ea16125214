"""Calling a kernel, on as many threads as the work is worth."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from ..operations import Work
from . import job, threads, tiling
from .job import FUSED
from .kernel import compile_kernel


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
        self._compiled = compile_kernel(*variant, tiling.is_planar(work.outer, work.inner))
        self._kernel = self._compiled.address
        self._call = ctypes.CFUNCTYPE(None)(self._kernel)  # declared arguments would cost time
        self._address, self._thread_count = address, thread_count

        arrays = len(work.inputs + work.given) + operation.outputs + operation.results
        self._pack = struct.Struct(f"{job.WORKSPACE}d{1 + arrays}q").pack
        field = 0 if address else job.NUMPY_DATA
        self._schedule = functools.cache(functools.partial(job.schedule, work, field))

        passes = 2 if operation.reduction and operation.map else 1
        streams = passes * sum(present) + operation.outputs
        self._traffic = work.outer * work.channels * work.inner * streams
        self._is_small = self._traffic < 2 * threads.GRAIN or numba.config.NUMBA_NUM_THREADS == 1

    def __call__(self, arrays: Sequence[Any], settings: Sequence[float]) -> None:
        parts = 1
        if not self._is_small:
            team = self._thread_count() if self._thread_count else 0
            if team != 1 and (pool := threads.pool()):
                team = min(team, pool.size) or pool.thread_count()
                parts = min(team, self._traffic // pool.grain) or 1

        packed, words, phases = self._schedule(parts)
        workspace = np.empty(words)
        if address := self._address:
            handles: Any = [0 if array is None else address(array) for array in arrays]
        else:
            handles = map(id, arrays)
        arguments = self._pack(*settings, id(workspace), *handles)
        if parts == 1:
            self._call(packed, arguments, FUSED, 0)
        else:
            pool.launch(self._kernel, packed, arguments, phases, parts, team)  # type: ignore[union-attr]
