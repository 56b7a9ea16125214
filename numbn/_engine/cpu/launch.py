"""Calling the kernel from Python."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from ..maths import Names, Operation, picker
from . import caches, kernel, threads
from .compiling import compiled
from .passing import STEP, Borrowed, SeveralOf
from .steps import Variant, names_of, steps_of
from .threads import Machine
from .tiles import is_planar
from .vectors import tuple_of

ALONE = Machine()


@functools.cache
def compiled_kernel() -> Any:
    matrices, vectors = SeveralOf(Borrowed(2)), SeveralOf(Borrowed(1))
    operands = matrices, matrices, vectors, vectors, SeveralOf(types.float64), Borrowed(2)
    arguments = (
        types.NamedTuple([STEP] * 5 + [types.intp] * 3, kernel.Steps),
        types.NamedTuple(operands, kernel.Operands),
        tuple_of(types.intp, 5),
        numba.typeof(ALONE),
    )
    return compiled(kernel.run, *arguments)


@functools.cache
def _runner(*variant: Any) -> Callable[..., None]:
    """The kernel with one variant's steps. Python calls it without a dispatch on types."""

    def address(step: Any) -> int:
        return step.library.get_pointer_to_function(step.fndesc.llvm_func_name) if step else 0

    found, entry = steps_of(Variant(*variant)), compiled_kernel().entry_point
    steps = *map(address, found[:5]), *found[5:]
    names = names_of(variant[0])
    inputs, outputs, given, written = map(picker, names)
    nothing = dict.fromkeys(["mask", *(name for group in names for name in group)])

    def run(arrays: dict[str, Any], settings: Any, shape: Any, machine: Machine) -> None:
        every = nothing | arrays
        operands = (
            inputs(every),
            outputs(every),
            given(every),
            written(every),
            settings,
            every["mask"],
        )
        entry(steps, operands, shape, machine)

    return run


def machine_for(
    inputs: int, outputs: int, nbytes: int, itemsize: int, count: int, launch: int
) -> Machine:
    """For `count` threads, on some full-size arrays of `nbytes` each."""
    streams = nbytes * (inputs + outputs) >= caches.for_a_call(count)
    return Machine(count, launch, caches.for_a_group() // (inputs * itemsize), int(streams))


def launch(
    operation: Operation,
    element: np.dtype[Any],
    per_channel: np.dtype[Any],
    shape: tuple[int, ...],
    arrays: dict[str, Any],
    settings: tuple[float, ...],
    thread_count: Callable[[], int] = int,
) -> None:
    """Run an operation on arrays whose types and shapes the caller has checked.

    Args:
        element: The type of the full-size arrays.
        per_channel: The type of the per-channel arrays that are not statistics.
        shape: As `kernel.run` takes it.
        arrays: By name, as `kernel.Operands` has them. An absent one is left out.
        thread_count: Gives the most threads to use, or 0 for Numba's setting.
    """
    outer, channels, inner, _, rows = shape
    if not channels:
        return None
    absent: Names = ()
    for name in operation.inputs:
        if name not in arrays:
            absent += (name,)
    run = _runner(operation, element, per_channel, absent, is_planar(rows, inner))
    size = outer * channels * inner
    if size * operation.traffic < 2 * threads.GRAIN:
        return run(arrays, settings, shape, ALONE)
    sizes = len(operation.inputs), len(operation.outputs), size * element.itemsize, element.itemsize

    def run_on(count: int, launch: int) -> None:
        run(arrays, settings, shape, machine_for(*sizes, count, launch))

    return threads.share(run_on, size * operation.traffic, thread_count)
