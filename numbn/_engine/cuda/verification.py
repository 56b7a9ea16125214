"""Trying each kernel on a small sample before it first serves a call on a device.

A kernel's machine code depends on the card, the driver and the compiler, and few of their
combinations have been tested. So its results must first agree with the CPU's. This finds a kernel
that is broken. It is no test of accuracy, and cannot find a fault that only some shapes have.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from ... import _engine
from ..._common import float_types
from ..gpu_support import GpuKernelError
from ..work import MOST_SETTINGS, Operand, Work
from . import copying, driver
from .schedule import Schedule
from .tiling import Layout

# Relative to a result's largest value. A result of a 16-bit type may also round the other way.
_TOLERANCE = {"float32": 2e-5, "float64": 1e-10}

# By device and kernels: what was wrong with their results, or None.
_verdicts: dict[tuple[int, Hashable], str | None] = {}


def check_work(work: Work, schedule: Schedule, stream: int) -> None:
    """Raise GpuKernelError unless the schedule's kernels are right on the current device."""
    kernels = tuple(launch.source for launch in schedule.launches)
    what = f"{work.operation.name} in {work.element}"
    _check(what, kernels, stream, functools.partial(_try_work, work, schedule.layout))


def check_copy(itemsize: int, rank: int, is_mask: bool, stream: int) -> None:
    kernel = copying.source(itemsize, rank, is_mask)
    _check("a strided copy", kernel, stream, functools.partial(_try_copy, itemsize, rank, is_mask))


def _check(what: str, kernels: Hashable, stream: int, attempt: Callable[[], str | None]) -> None:
    device = driver.current_device()
    subject = f"numbn's CUDA kernel for {what}"
    if (device, kernels) not in _verdicts:
        if driver.is_capturing(stream):
            raise GpuKernelError(
                f"{subject} is checked at its first use, which cannot be inside a graph capture; "
                "make the same call once before capturing"
            )
        try:
            _verdicts[device, kernels] = attempt()
        except Exception as error:  # from Numba, NVVM or the driver, which share no base class
            raise GpuKernelError(f"{subject} cannot run on cuda:{device}: {error}") from error
    if fault := _verdicts[device, kernels]:
        raise GpuKernelError(
            f"{subject} gives wrong results on cuda:{device}, so it is not used: on a sample, "
            f"{fault}. Use the CPU, and please report this with the card and the CUDA version"
        )


def _sample(work: Work, layout: Layout) -> dict[str, np.ndarray]:
    """Arguments that take the same kernels as `work`, and several blocks for each channel."""
    operation, rng = work.operation, np.random.default_rng(0)
    shape = (3, 5, 347 * layout.lanes) if layout.is_planar else (701, 9 * layout.lanes, 1)
    element = work.operands["x"].dtype
    arrays = {name: rng.normal(name == "x", 1, shape).astype(element) for name in operation.inputs}
    for name in (*operation.given, *operation.updated):
        dtype = work.operands[name].dtype if name in work.operands else np.float64
        arrays[name] = rng.uniform(0.5, 1.5, shape[1]).astype(dtype)
    if operation.is_masked:
        arrays["mask"] = rng.random((shape[0], 1, shape[2])) < 0.75
    return arrays


def _try_work(work: Work, layout: Layout) -> str | None:
    operation = replace(work.operation, is_bundled=False, per_ghost=())
    arrays, made = _sample(work, layout), (*operation.outputs, *operation.results)
    settings = {name: 0.25 + 0.1 * at for at, name in enumerate(operation.settings)}
    on_cpu = {name: array.copy() for name, array in arrays.items()}
    expected = on_cpu | _engine.run(operation, on_cpu | settings | {"out": None}, 1)

    arrays |= {name: np.full_like(expected[name], np.nan) for name in made}
    operands = {name: Operand(at, array.dtype) for at, (name, array) in enumerate(arrays.items())}
    x = arrays["x"]
    limits = [float(float_types.finfo(arrays[name].dtype).max) for name in operation.updated]
    outer, channels, inner = x.shape
    sample = Work(work.operation, outer, channels, inner, operands, operation.all_settings)
    schedule = Schedule(sample, layout.lanes * x.itemsize)
    numbers = [*settings.values(), *limits, *[0.0] * MOST_SETTINGS][:MOST_SETTINGS]
    run, workspace = schedule.load(), np.full(schedule.workspace_bytes + 1, 0xFF, np.uint8)
    with driver.borrowed([*arrays.values(), workspace]) as addresses:
        run(0, addresses[:-1], numbers, addresses[-1])

    for name in (*made, *operation.updated):
        found, wanted = arrays[name].astype(np.float64), expected[name].astype(np.float64)
        rounding = 2 * float(float_types.finfo(arrays[name].dtype).eps)
        with np.errstate(invalid="ignore"):
            error = np.abs(found - wanted).max() / np.abs(wanted).max(initial=1.0)
        if not error <= max(_TOLERANCE[work.working.name], rounding):
            return f"{name} differs from the CPU's by {error:.2g} of its largest value"
    return None


def _try_copy(itemsize: int, rank: int, is_mask: bool) -> str | None:
    """Reverse the order of the axes."""
    shape = (67, 5, 3, *[1] * rank)[:rank]
    rng = np.random.default_rng(0)
    origin = rng.integers(0, 4, shape).astype(f"u{itemsize}") << (8 * itemsize - 3)
    expected = np.asfortranarray(origin != 0 if is_mask else origin)
    target = np.zeros_like(expected)
    strides = [[step // each.itemsize for step in each.strides] for each in (target, origin)]
    launch = copying.prepare(list(zip(shape, *strides, strict=True)), itemsize, is_mask)
    with driver.borrowed([target, origin]) as (to, start):
        launch(0, to, start)
    return None if np.array_equal(target, expected) else "the copy differs from its origin"
