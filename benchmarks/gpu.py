"""asv: the CUDA back end beside PyTorch with cuDNN and a device copy. Skipped without a GPU."""

import functools
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numbn

from .grid import DECAY, DTYPES, EPS, GRID, MOST_ERROR, OPERATIONS, Shape

# Over 100 MB even in a 16-bit type, so that neither the L2 cache nor the host decides.
LARGE = {
    str(shape): shape
    for shape in (
        Shape((256, 64, 56, 56)),
        Shape((1024, 256, 14, 14)),
        Shape((2048, 512, 7, 7)),
        Shape((352, 3, 224, 224)),
        Shape((256, 56, 56, 64), axis=3),
        Shape((352, 224, 224, 3), axis=3),
        Shape((12_800, 4096)),
    )
}
SHAPES = GRID | LARGE

_TRAFFIC = dict(zip(OPERATIONS, (2, 3, 5, 8), strict=True))  # tensors that two passes move
_CALLS, _ROUNDS = 5, 5
_HEAD_START = 40_000_000  # GPU cycles: about 20 ms, for the host to queue a round's calls in

Calls = dict[str, Callable[[], Any]]


class Cell(NamedTuple):
    """Seconds of the GPU's time for one call, and for `with_host` of whichever is slower."""

    ours: float
    with_host: float
    pytorch: float
    copy: float  # for as many bytes as two passes move
    error: float


def has_gpu() -> bool:
    if not all(map(importlib.util.find_spec, ("torch", "numba_cuda"))):
        return False
    return importlib.import_module("torch").cuda.is_available()


def arguments_for(shape: Shape, dtype: str, device: str) -> list[Any]:
    """x, gy and ggx with the channels on axis 1, then gamma, beta, mean, var and two cotangents."""
    import torch

    torch.manual_seed(0)
    full = torch.randn((3, *shape.sizes), device=device).to(getattr(torch, dtype))
    kind = torch.float64 if dtype == "float64" else torch.float32
    rows = 0.5 + torch.rand((6, shape.sizes[shape.axis]), dtype=kind, device=device)
    return [*(part.movedim(shape.axis, 1) for part in full), *(row.clone() for row in rows)]


def _ours(x: Any, gy: Any, ggx: Any, gamma: Any, beta: Any, mean: Any, var: Any, *ab: Any) -> Calls:
    running = {"running_mean": mean.clone(), "running_var": var.clone()}
    stats = numbn.batch_norm_forward(x, gamma, beta)[1]
    return {
        "inference": lambda: numbn.fixed_batch_norm(x, gamma, beta, mean, var),
        "forward": lambda: numbn.batch_norm_forward(x, gamma, beta, **running)[0],
        "backward": lambda: numbn.batch_norm_backward(gy, x, gamma, stats).x,
        "second order": lambda: numbn.batch_norm_double_backward(ggx, *ab, gy, x, gamma, stats).x,
    }


def _pytorch(
    x: Any, gy: Any, ggx: Any, gamma: Any, beta: Any, mean: Any, var: Any, *ab: Any
) -> Calls:
    """Through autograd, which is how PyTorch reaches cuDNN's backward."""
    import torch

    batch_norm, grad = torch.nn.functional.batch_norm, torch.autograd.grad
    running = mean.clone(), var.clone()
    *leaves, cotangent = (tensor.detach().requires_grad_() for tensor in (x, gamma, beta, gy))
    y = batch_norm(leaves[0], *running, *leaves[1:], True, 1 - DECAY, EPS)
    first = grad(y, leaves, cotangent, create_graph=True)
    again = [*leaves[:2], cotangent]
    updated = mean.clone(), var.clone()
    return {
        "inference": lambda: batch_norm(x, mean, var, gamma, beta, False, 0.0, EPS),
        "forward": lambda: batch_norm(x, *updated, gamma, beta, True, 1 - DECAY, EPS),
        "backward": lambda: grad(y, leaves, gy, retain_graph=True)[0],
        "second order": lambda: grad(first, again, (ggx, *ab), retain_graph=True)[0],
    }


def _seconds(call: Callable[[], Any], hide_host: bool) -> float:
    import torch

    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    if hide_host:
        torch.cuda._sleep(_HEAD_START)
    start.record()
    for _ in range(_CALLS):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000 / _CALLS


def race(*turns: tuple[Callable[[], Any], bool]) -> list[float]:
    """Each call's median seconds, with or without the host's time hidden. They take turns."""
    rounds = [[_seconds(*turn) for turn in turns] for _ in range(1 + _ROUNDS)][1:]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def error_of(actual: Any, expected: Any, most: float, what: str) -> float:
    """Relative to the largest value. No time is reported for a wrong result."""
    error = float(((actual - expected).abs().max() / expected.abs().max()).detach())
    if not error <= most:
        raise ArithmeticError(f"{what} is off by {error:.1e}")
    return error


@functools.cache
def measure(name: str, dtype: str, device: str = "cuda") -> dict[str, Cell]:
    """Each operation on one shape, checked against PyTorch in float64."""
    arguments = arguments_for(SHAPES[name], dtype, device)
    ours, theirs = _ours(*arguments), _pytorch(*arguments)
    exact = _pytorch(*(tensor.double() for tensor in arguments))
    cells = {}
    for operation in OPERATIONS:
        what = f"{operation} on {name} in {dtype}"
        error = error_of(ours[operation](), exact[operation](), MOST_ERROR[dtype], what)
        turns = [(ours[operation], True), (ours[operation], False)]
        turns += [(theirs[operation], True), (arguments[0].clone, True)]
        *times, copy = race(*turns)
        cells[operation] = Cell(*times, copy * _TRAFFIC[operation] / 2, error)
    return cells


class Gpu:
    params = (list(SHAPES), OPERATIONS, list(DTYPES))
    param_names = ("shape", "operation", "dtype")
    unit = "ratio"
    timeout = 300

    def setup(self, shape: str, operation: str, dtype: str) -> None:
        if not has_gpu():
            raise NotImplementedError("needs a GPU, numba-cuda, and PyTorch built for CUDA")
        self.cell = measure(shape, dtype)[operation]

    def track_time_over_pytorch(self, *_: str) -> float:
        return self.cell.ours / self.cell.pytorch

    def track_time_over_copy(self, *_: str) -> float:
        return self.cell.ours / self.cell.copy
