"""Print one table of numbn's speed on a GPU, a row at a time. The columns are timed by CUDA events:

numbn, PyTorch, compiled   The GPU's time for a call that is already queued. PyTorch uses cuDNN
                           where it can, and "compiled" is torch.compile.
with host                  For calls made back to back, which on small tensors is Python's time.
speedup                    Over the faster of PyTorch's ways.
of copy                    The share of a device copy's bandwidth, counting 2 tensors for
                           inference, 3 for forward, 5 for backward and 8 for the second order.
error                      Against PyTorch in float64, relative to the largest value.
"""

import argparse
from statistics import geometric_mean
from typing import Any

from . import gpu
from .grid import DTYPES, OPERATIONS
from .tables import microseconds, print_heading, print_row


def plain(dtype: str) -> None:
    columns = "numbn", "with host", "PyTorch", "speedup", "of copy", "error"
    print_heading("shape", "operation", *columns)
    for name in [*gpu.LARGE, *gpu.GRID]:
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


def fused(dtype: str) -> None:
    from . import gpu_fused

    print_heading("shape", "forward and backward", *_STEP_COLUMNS)
    for shape in gpu_fused.SHAPES:
        for name in gpu_fused.FUSIONS:
            _print_step(shape, name, gpu_fused.measure_fusion(shape, name, dtype))


def model(dtype: str) -> None:
    from . import gpu_fused

    print_heading("model", "with host", *_STEP_COLUMNS)
    _print_step("ResNet-18", "training step", gpu_fused.measure_model(dtype))


TABLES = {table.__name__: table for table in (plain, fused, model)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("dtypes", nargs="+", choices=DTYPES)
    options = parser.parse_args()
    if not gpu.has_gpu():
        parser.error("this needs an NVIDIA GPU, numba-cuda, and PyTorch built for CUDA")
    for dtype in options.dtypes:
        print(f"\n{options.table}, {dtype}, in microseconds")
        TABLES[options.table](dtype)


if __name__ == "__main__":
    main()
