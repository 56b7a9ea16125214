"""asv: the CPU engine's time, distance from the floor, memory and start-up."""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np

import numbn

from .contenders import ours
from .floor import floor
from .grid import DTYPES, GRID, OPERATIONS, Batch, Shape
from .timing import race


class Operations:
    params = (list(GRID), OPERATIONS, list(DTYPES))
    param_names = ("shape", "operation", "dtype")
    rounds, repeat = 1, (5, 20, 0.5)

    def setup(self, shape: str, operation: str, dtype: str) -> None:
        self.call = ours(_batch(shape, dtype))[operation]
        self.call()

    def time_call(self, *_: str) -> None:
        self.call()


class Floor:
    params = (list(GRID), OPERATIONS)
    param_names = ("shape", "operation")
    unit = "× floor"

    def track_time_over_floor(self, shape: str, operation: str) -> float:
        batch = _batch(shape, "float32")
        seconds = race({"numbn": ours(batch)[operation], "floor": floor(batch)[operation]})
        return seconds["numbn"] / seconds["floor"]


class Memory:
    params = (("32x64x56x56", "32x56x56x64 last", "4096x1024"), OPERATIONS)
    param_names = ("shape", "operation")

    def setup(self, shape: str, operation: str) -> None:
        self.call = ours(_batch(shape, "float32"))[operation]
        self.call()

    def peakmem_process(self, *_: str) -> None:
        self.call()

    def track_workspace(self, *_: str) -> int:
        """The most that a call holds beyond what it returns."""
        tracemalloc.start()
        results = self.call()
        returned, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del results
        return peak - returned

    track_workspace.unit = "bytes"  # type: ignore[attr-defined]


class Growth:
    params = (("planar", "channels last"), OPERATIONS)
    param_names = ("layout", "operation")
    unit = "ratio"

    def track_time_of_ten_times_the_batch(self, layout: str, operation: str) -> float:
        sizes, axis = ((64, 56, 56), 1) if layout == "planar" else ((56, 56, 64), 3)
        calls = {str(n): ours(Batch.random(Shape((n, *sizes), axis)))[operation] for n in (96, 960)}
        seconds = race(calls, rounds=5)
        return seconds["960"] / seconds["96"]


class NewShapes:
    unit = "ratio"

    def track_time_of_a_new_shape_over_a_repeated_one(self) -> float:
        x, sizes = Batch.random(Shape((2000, 32))).x, iter(range(100, 2000))

        def seconds(batch_sizes: list[int]) -> float:
            start = time.perf_counter()
            for size in batch_sizes:
                y, stats = numbn.batch_norm_forward(x[:size])
                numbn.batch_norm_backward(y, x[:size], None, stats)
            return time.perf_counter() - start

        seconds([50, 2000])
        turns = [list(itertools.islice(sizes, 100)) for _ in range(9)]
        return statistics.median(seconds(turn) / seconds(turn) for turn in turns)


class FromNjit:
    """Forward and backward on a 32×64 batch, called from compiled code."""

    unit = "× a hand-written loop"

    def track_speed(self) -> float:
        from .compiled import by_hand, by_numbn, repeated

        x, gy, _, gamma, beta, *_ = Batch.random(Shape((32, 64)))
        np.testing.assert_allclose(
            *(f(x, gy, gamma, beta)[1] for f in (by_hand, by_numbn)), atol=1e-4
        )
        calls = {
            f.__name__: functools.partial(repeated(f), x, gy, gamma, beta)
            for f in (by_hand, by_numbn)
        }
        seconds = race(calls)
        return seconds["by_hand"] / seconds["by_numbn"]


class StartUp:
    """A new process that runs one forward and one backward, large enough for the threads."""

    params = ("cold", "warm")
    param_names = ("cache",)
    unit = "seconds"

    def track_import_and_first_call(self, cache: str) -> float:
        code = "import numbn, numpy; x = numpy.ones((32, 64, 14, 14), 'f4')\n"
        code += "numbn.batch_norm_backward(x, x, None, numbn.batch_norm_forward(x)[1])"
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(1 if cache == "cold" else 2):
                start = time.perf_counter()
                environment = os.environ | {"NUMBA_CACHE_DIR": folder}
                subprocess.run([sys.executable, "-c", code], env=environment, check=True)
            return time.perf_counter() - start


def timeraw_import() -> str:
    return "from numbn import batch_norm"


@functools.cache
def _batch(shape: str, dtype: str) -> Batch:
    """asv sets up again before every sample."""
    return Batch.random(GRID[shape], dtype)
