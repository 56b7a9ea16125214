"""The host's time for a warm training step on a GPU, under the tests' stand-in for the driver.

    python -m benchmarks.host [--source a-folder-with-another-numbn]

It needs gcc, numba-cuda and PyTorch, and no card: CPU tensors are passed off as a GPU's, and the
timed launches execute nothing. A real driver adds a few microseconds to each launch.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .timing import race

_SHAPE = 8, 64, 8, 8


def _counts(call: Callable[[], Any]) -> tuple[int, int]:
    """The calls of Python and C functions, and the launches."""
    from tests import emulated_gpu

    events: list[str] = []
    sys.setprofile(lambda _, event, __: events.append(event))
    call()
    sys.setprofile(None)
    with emulated_gpu.driver.calls() as names:
        call()
    return events.count("call") + events.count("c_call"), names.count("cuLaunchKernel")


def _steps() -> dict[str, Callable[[], Any]]:
    import torch
    from torch import nn

    import numbn.torch

    x, gy = torch.randn(_SHAPE, requires_grad=True), torch.randn(_SHAPE)

    def step_of(model: nn.Module) -> Callable[[], Any]:
        leaves = [x, *model.parameters()]
        return lambda: torch.autograd.grad(model(x), leaves, gy)

    def on_arrays() -> None:
        stats = numbn.batch_norm_forward(x)[1]
        numbn.batch_norm_backward(gy, x, None, stats)

    plain = numbn.torch.convert(nn.Sequential(nn.BatchNorm2d(_SHAPE[1])))
    fused = numbn.torch.convert(nn.Sequential(nn.BatchNorm2d(_SHAPE[1]), nn.ReLU()), fuse=True)
    return {"converted": step_of(plain), "fused with ReLU": step_of(fused), "functions": on_arrays}


def main() -> None:
    from tests import emulated_gpu  # asv imports this module, and cannot import that one

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="the folder that holds numbn")
    if source := parser.parse_args().source:
        sys.path.insert(0, str(source.resolve()))
    emulated_gpu.install(90)

    from numba import cuda

    import numbn._engine
    from tests.emulated_gpu.torch import tensors_on_the_gpu

    cuda.current_context()  # PyTorch keeps one current
    steps = _steps()
    if support := sys.modules.get("numbn._engine.gpu_support"):
        support.SMALLEST_WORTHWHILE = 0
        with tensors_on_the_gpu():  # the check at a kernel's first use needs it to be executed
            for step in steps.values():
                step()

    print(f"Forward and backward on {_SHAPE} in float32, from {Path(numbn.__file__).parent}\n")
    print("| norm | µs | function calls | launches |\n|---|--:|--:|--:|")
    with tensors_on_the_gpu(is_executed=False), emulated_gpu.driver.watching("launch", None):
        for name, seconds in race(steps).items():
            print(f"| {name}", f"{1e6 * seconds:.0f}", *_counts(steps[name]), sep=" | ", end=" |\n")


if __name__ == "__main__":
    main()
