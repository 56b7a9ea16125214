"""The host's time for a warm call on a GPU, under the tests' stand-in for the driver.

    python -m benchmarks.host [--source a-folder-with-another-numbn]

It needs gcc and numba-cuda, and no card. A real driver adds a few microseconds to each launch, and
far more to each of Numba's allocations. "Bare" is the same launches, with nothing around them.
"""

import argparse
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.engine.cuda.driver import stand_in

from .timing import race

_SHAPE = 32, 64, 14, 14


def _bare(call: Callable[[], Any]) -> Callable[[], None]:
    """The launches of a call, straight through NVIDIA's bindings with nothing left to convert."""
    from cuda.bindings import driver

    launches = []

    def keep(launch: Any) -> int:
        each = launch.contents
        kernel, stream = driver.CUfunction(each.kernel), driver.CUstream(each.stream)
        launches.append((kernel, *each.grid, *each.block, each.shared, stream, 0, 0))
        return 0

    call()
    with stand_in.watching("launch", keep):
        call()

    def replay() -> None:
        for arguments in launches:
            driver.cuLaunchKernel(*arguments)

    return replay


def _python_calls(call: Callable[[], Any]) -> int:
    events: list[str] = []
    sys.setprofile(lambda _, event, __: events.append(event))
    call()
    sys.setprofile(None)
    return events.count("call")


def measure() -> None:
    from numba import cuda

    import numbn
    from tests.engine.cuda.driver import pooled

    pooled.install()
    print(f"batch_norm_forward on {_SHAPE} in float32, from {Path(numbn.__file__).parent}\n")
    print("| arrays | running statistics | call, µs | bare, µs | Python calls |")
    print("|---|---|--:|--:|--:|")
    for library, empty in [("pooled, as CuPy's", pooled.empty), ("Numba's", cuda.device_array)]:
        x, (gamma, beta, mean, var) = empty(_SHAPE, "f4"), [empty((64,), "f4") for _ in range(4)]
        for updates, running in [("no", {}), ("yes", {"running_mean": mean, "running_var": var})]:
            call = functools.partial(numbn.batch_norm_forward, x, gamma, beta, **running)
            times = [f"{1e6 * t:.1f}" for t in race({"call": call, "bare": _bare(call)}).values()]
            print(f"| {library}", updates, *times, f"{_python_calls(call)} |", sep=" | ")


def main() -> int:
    root = Path(__file__).parents[1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=root, help="the folder that holds numbn")
    # This clone's benchmark comes first, and then the other folder's numbn.
    code = "import sys, benchmarks.host as h; sys.path.insert(0, sys.argv[1]); h.measure()"
    command = [sys.executable, "-c", code, os.fspath(parser.parse_args().source.resolve())]
    with stand_in.environment() as environment:
        return subprocess.run(command, cwd=root, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
