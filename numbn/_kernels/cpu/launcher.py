"""From a piece of work to a kernel call: the tiling, the workspace and the threads."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from ..formulas import Settings
from ..operations import Work, absent_value
from . import threads, tiling
from .kernel import MAP, REDUCE, SOLVE, Job, Prototype, compile_kernel, job_types
from .memory import Parameters

_FUSED = REDUCE | SOLVE | MAP


class _Schedule(NamedTuple):
    job: bytes
    workspace: int  # bytes
    phases: bytes  # one launch for each


class Launcher:
    """Runs one piece of work, again and again, on arrays of one library.

    A call is a few microseconds, so it does no more than pack the arrays' handles. `handle` gives
    an array's; its data's address lies `field` bytes into that, or is the handle if `field` is 0.
    """

    def __init__(
        self,
        work: Work,
        handle: Callable[[Any], int],
        field: int = 0,
        thread_count: Callable[[], int] | None = None,
    ) -> None:
        operation, dtype = work.operation, work.inputs[0]
        assert dtype is not None
        self._work, self._handle, self._field = work, handle, field
        self._thread_count = thread_count

        variant = operation, dtype.name, tuple(kind is not None for kind in work.inputs)
        self._types = job_types(*variant)
        self._kernel = compile_kernel(*variant, tiling.is_planar(work.outer, work.inner)).address
        self._call = Prototype(self._kernel)

        passes = 2 if operation.reduction and operation.map else 1
        streams = passes * sum(variant[2]) + operation.outputs
        self._traffic = work.outer * work.channels * work.inner * streams
        self._arrays = len(work.inputs + work.given) + operation.outputs + operation.results
        self._pack = struct.Struct(f"{len(Settings._fields)}d{self._arrays + 1}q").pack
        self._serial = self._schedule(1)
        self._parallel: dict[int, _Schedule] = {}

    def __call__(self, arrays: Sequence[Any], settings: Sequence[float]) -> None:
        if self._traffic >= 2 * threads.GRAIN and self._run_in_parallel(arrays, settings):
            return
        job, nbytes, _ = self._serial
        workspace = np.empty(nbytes, np.uint8)
        self._call(job, self._arguments(arrays, settings, workspace), _FUSED, 0)

    def _arguments(self, arrays: Sequence[Any], settings: Sequence[float], workspace: Any) -> bytes:
        handle = self._handle
        if self._field:
            return self._pack(*settings, handle(workspace), *map(handle, arrays))
        addresses = [0 if array is None else handle(array) for array in arrays]
        return self._pack(*settings, workspace.ctypes.data, *addresses)

    def _run_in_parallel(self, arrays: Sequence[Any], settings: Sequence[float]) -> bool:
        most = numba.config.NUMBA_NUM_THREADS
        team = min(self._thread_count(), most) if self._thread_count else most
        if team == 1 or not (pool := threads.pool()):
            return False
        if not self._thread_count:
            team = pool.thread_count()
        parts = min(team, self._traffic // pool.grain)
        if parts < 2:
            return False

        if parts not in self._parallel:
            self._parallel[parts] = self._schedule(parts)
        job, nbytes, phases = self._parallel[parts]
        workspace = np.empty(nbytes, np.uint8)
        arguments = self._arguments(arrays, settings, workspace)
        if pool.turn and not pool.turn.acquire(blocking=False):
            return False
        try:
            pool.launch(self._kernel, job, arguments, phases, parts, team)
        finally:
            if pool.turn:
                pool.turn.release()
        return True

    def _schedule(self, parts: int) -> _Schedule:
        work, operation = self._work, self._work.operation
        reduces = operation.reduction is not None
        tiles = tiling.choose(work.outer, work.channels, work.inner, parts, reduces)
        phases = [_FUSED]
        if not tiling.is_fused(tiles, parts):
            phases = [REDUCE] * reduces + [SOLVE] + [MAP] * bool(operation.map)

        # The workspace: every thread's scratch, then the partials and coefficients of the groups.
        size, columns = tiles.group_size, tiles.group_size * tiles.spread * tiles.repeats
        scratch, part_pitch = [], 0
        for table, length in zip(self._types.scratch, [size] * 2 + [columns] * 3, strict=True):
            scratch.append(part_pitch)
            part_pitch += table.nbytes(length)
        chunk_pitch = self._types.partials.nbytes(size)
        partials = parts * part_pitch
        coefficients = partials + tiles.bands * tiles.pieces * chunk_pitch
        group_pitch = coefficients - partials + self._types.coefficients.nbytes(size)
        places = parts if phases == [_FUSED] else tiles.groups

        workspace, inputs, outputs, given, results = self._numbered_arrays()
        job = Job(
            tiles,
            [parts],
            [self._field],
            workspace,
            inputs,
            outputs,
            given,
            results,
            scratch,
            [partials],
            [coefficients],
            [part_pitch],
            [group_pitch],
            [chunk_pitch],
        )
        words = np.array([word for member in job for word in member], np.int64)
        return _Schedule(words.tobytes(), partials + places * group_pitch + 64, bytes(phases))

    def _numbered_arrays(self) -> tuple[list[int], ...]:
        """The words of the Job's workspace, inputs, outputs, given and results."""
        work, operation = self._work, self._work.operation
        workspace = len(Settings._fields)
        numbers = iter(range(workspace + 1, workspace + 1 + self._arrays))

        def take(dtypes: Sequence[Any]) -> list[int]:
            pairs = zip(dtypes, numbers, strict=False)
            return [workspace if dtype is None else number for dtype, number in pairs]

        def kinds(dtypes: Sequence[Any], absent: Sequence[float]) -> list[int]:
            pairs = zip(dtypes, absent, strict=True)
            return [
                Parameters.KINDS.index(or_else if d is None else d.name) for d, or_else in pairs
            ]

        inputs, given = take(work.inputs), take(work.given)
        outputs = take(work.inputs[:1] * operation.outputs)
        results = take(work.results[: operation.results]) + given[len(given) - operation.updated :]
        given += kinds(work.given, [absent_value(name) for name in operation.given])
        results += kinds(work.results, [0.0] * len(results))
        return [workspace], inputs, outputs, given, results
