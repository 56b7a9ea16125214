"""Test and time numbn on this machine's NVIDIA GPU, and write a report that can be sent on.

It runs from a clone, and uses CuPy and pytest-xdist if they are installed. It starts nothing new
after 20 minutes, and exits with 1 if anything failed or was left undone. The columns are timed by
CUDA events:

numbn, PyTorch, compiled   The GPU's time for a call that is already queued. PyTorch uses cuDNN
                           where it can, and "compiled" is torch.compile.
with host                  For calls made back to back, which on small tensors is Python's time.
speedup                    Over the faster of PyTorch's ways.
of copy                    The share of a device copy's bandwidth, counting 2 tensors for
                           inference, 3 for forward, 5 for backward and 8 for the second order.
error                      Against PyTorch in float64, relative to the largest value.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import importlib.util
import io
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, TextIO

from . import gpu
from .grid import DTYPES, OPERATIONS
from .tables import microseconds, print_heading, print_row

# Seconds from the start. The tables share what is left, and none starts a row past its share.
_COMPILED, _TESTED, _TIMED = 120, 420, 1200
_WORKERS = min(os.cpu_count() or 1, 8)  # each takes a CUDA context


class _Both(io.TextIOBase):
    def __init__(self, *files: TextIO) -> None:
        self._files = files

    def write(self, text: str) -> int:
        for file in self._files:
            print(text, end="", file=file, flush=True)
        return len(text)


@functools.cache
def _kernels() -> list[Any]:
    from tests.engine.cuda import variants

    return variants.sources(variants.COMMON + variants.RARE) + variants.COPIES


def _compile(number: int) -> None:
    from numbn._engine.cuda import hardware

    with hardware.using(0):
        hardware.compiled(_kernels()[number])


def compile_kernels(deadline: float) -> None:
    """In parallel, into the disk cache. Any that are left compile on first use."""
    count = len(_kernels())
    print(f"Compiling {count} kernels", file=sys.stderr)
    with multiprocessing.get_context("spawn").Pool(_WORKERS) as pool:
        work = pool.map_async(_compile, range(count), chunksize=4)
        work.wait(deadline - time.monotonic())
        if work.ready():
            work.get()


def run_tests(deadline: float) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "tests/engine", "-k", "gpu_"]
    if importlib.util.find_spec("xdist"):  # most of the time goes to the NumPy reference
        command += ["-n", str(_WORKERS)]
    print("Testing", file=sys.stderr)
    try:
        done = subprocess.run(
            [*command, "--tb=short"],
            cwd=Path(__file__).parents[1],
            timeout=deadline - time.monotonic(),
            capture_output=True,
            text=True,
        )
    except subprocess.TimeoutExpired:
        print("\nThe tests ran out of time. Run them alone:", *command[1:])
        return False
    print(f"\n```text\n{done.stdout}{done.stderr}```")
    return done.returncode == 0


# Each table yields between its rows, where it may be stopped.


def plain(dtype: str) -> Iterator[None]:
    columns = "numbn", "with host", "PyTorch", "speedup", "of copy", "error"
    print_heading("shape", "operation", *columns)
    for name in [*gpu.LARGE, *gpu.GRID]:
        yield
        for operation, cell in gpu.measure(name, dtype).items():
            times = map(microseconds, (cell.ours, cell.with_host, cell.pytorch))
            ratios = f"{cell.pytorch / cell.ours:.2f}", f"{cell.copy / cell.ours:.0%}"
            print_row(name, operation, *times, *ratios, f"{cell.error:.0e}")

    print_heading("over 100 MB", "operation", "speedup", "worst", "of copy", "worst")
    for operation in OPERATIONS:
        cells = [gpu.measure(name, dtype)[operation] for name in gpu.LARGE]
        speedups = [cell.pytorch / cell.ours for cell in cells]
        shares = [cell.copy / cell.ours for cell in cells]
        summary = [f"{pick(speedups):.2f}" for pick in (geometric_mean, min)]
        summary += [f"{pick(shares):.0%}" for pick in (geometric_mean, min)]
        print_row(dtype, operation, *summary)


_STEP_COLUMNS = "numbn", "PyTorch", "compiled", "speedup", "error"


def _print_step(first: str, second: str, step: Any) -> None:
    speedup = min(step.eager, step.compiled) / step.ours
    print_row(first, second, *map(microseconds, step[:3]), f"{speedup:.2f}", f"{step.error:.0e}")


def fused(dtype: str) -> Iterator[None]:
    from . import gpu_fused

    print_heading("shape", "forward and backward", *_STEP_COLUMNS)
    for shape in gpu_fused.SHAPES:
        for name in gpu_fused.FUSIONS:
            yield
            _print_step(shape, name, gpu_fused.measure_fusion(shape, name, dtype))


def model(dtype: str) -> Iterator[None]:
    from . import gpu_fused

    print_heading("model", "with host", *_STEP_COLUMNS)
    yield
    _print_step("ResNet-18", "training step", gpu_fused.measure_model(dtype))


TABLES = {table.__name__: table for table in (plain, fused, model)}


def print_table(name: str, dtype: str, deadline: float) -> bool:
    """Whether it was finished. One that fails says why, and leaves the others to go on."""
    print(f"\n## {name}, {dtype}, in microseconds")
    try:
        if all(time.monotonic() < deadline for _ in TABLES[name](dtype)):
            return True
        print(f"\nOut of time. For all of it: --no-tests --tables {name} --dtypes {dtype}")
    except Exception:
        print(f"\n```text\n{traceback.format_exc()}```")
    return False


def print_card() -> None:
    import torch

    packages = "numba", "numba-cuda", "numpy", "torch"
    print("# numbn on", torch.cuda.get_device_name())
    print("\nsm_{}{}".format(*torch.cuda.get_device_capability()), end=", ")
    print(*(f"{name} {importlib.metadata.version(name)}" for name in packages), sep=", ", end=", ")
    print("cuDNN", torch.backends.cudnn.version())


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dtypes", nargs="*", choices=DTYPES, default=["float32", "bfloat16"])
    parser.add_argument("--tables", nargs="*", choices=TABLES, default=list(TABLES))
    parser.add_argument("--no-tests", action="store_true", help="only print the tables")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args()
    if not gpu.has_gpu():
        return parser.error("this needs an NVIDIA GPU, numba-cuda, and PyTorch built for CUDA")

    wanted = [(name, dtype) for name in options.tables for dtype in options.dtypes]
    with (
        options.report.open("w", encoding="utf-8") as report,
        contextlib.redirect_stdout(_Both(sys.stdout, report)),
    ):
        print_card()
        outcomes = []
        if not options.no_tests:
            compile_kernels(start + _COMPILED)
            outcomes.append(run_tests(start + _TESTED))
        for done, table in enumerate(wanted):
            share = (start + _TIMED - (now := time.monotonic())) / (len(wanted) - done)
            outcomes.append(print_table(*table, now + share))
    print(f"\nThis is also in {options.report}")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
