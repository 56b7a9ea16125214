"""Test and time numbn on this machine's NVIDIA GPU, in 8 minutes: python -m benchmarks.check_gpu"""

import argparse
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean

from . import gpu
from .compare import microseconds, print_heading, print_row
from .grid import DTYPES, OPERATIONS

# Seconds from the start, by which each stage has to be over.
_COMPILED, _TESTED, _TIMED = 120, 320, 450
_WORKERS = min(os.cpu_count() or 1, 8)  # each takes a CUDA context


def _compile(number: int) -> None:
    from numbn._engine.cuda import hardware
    from tests.engine.cuda.variants import everything

    with hardware.using(0):
        hardware.compiled(everything()[number])


def compile_kernels(deadline: float) -> None:
    """In parallel, into the disk cache. Any that are left compile on first use."""
    from tests.engine.cuda.variants import everything

    count = len(everything())
    print(f"Compiling {count} kernels", flush=True)
    with multiprocessing.get_context("spawn").Pool(_WORKERS) as pool:
        work = pool.map_async(_compile, range(count), chunksize=4)
        work.wait(deadline - time.monotonic())
        if work.ready():
            work.get()


def run_tests(deadline: float) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "tests/engine", "-k", "gpu_"]
    if importlib.util.find_spec("xdist"):  # most of the time goes to the NumPy reference
        command += ["-n", str(_WORKERS)]
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], timeout=deadline - time.monotonic()
        )
    except subprocess.TimeoutExpired:
        print("\nThe tests ran out of time. Run them alone:", *command[1:])
        return False
    return done.returncode == 0


def print_table(dtype: str, deadline: float) -> bool:
    print(f"\n{dtype}, in microseconds")
    columns = "numbn", "with host", "PyTorch", "speedup", "of copy", "error"
    print_heading("shape", "operation", *columns)
    for name in [*gpu.LARGE, *gpu.GRID]:
        if time.monotonic() > deadline:
            print(f"Out of time. For the rest: --no-tests --dtypes {dtype}")
            return False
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
    return True


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="*", choices=DTYPES, default=["float32", "bfloat16"])
    parser.add_argument("--no-tests", action="store_true", help="only print the tables")
    options = parser.parse_args()
    if not gpu.has_gpu():
        return parser.error("this needs an NVIDIA GPU, numba-cuda, and PyTorch built for CUDA")

    import torch

    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    compile_kernels(start + _COMPILED)
    passed = options.no_tests or run_tests(start + _TESTED)
    finished = all(print_table(dtype, start + _TIMED) for dtype in options.dtypes)
    return 0 if passed and finished else 1


if __name__ == "__main__":
    sys.exit(main())
