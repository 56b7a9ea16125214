"""Calling the kernel from Python."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numba
import numpy as np
from numba import types

from ..maths import Names, Operation, picker
from . import kernel, threads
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
def _prepared(*variant: Any) -> tuple[Any, ...]:
    """The kernel, which Python calls without a dispatch on types; one variant's steps; and a
    function for each group of its operands, which picks those from all the arrays."""

    def address(step: Any) -> int:
        return step.library.get_pointer_to_function(step.fndesc.llvm_func_name) if step else 0

    found = steps_of(Variant(*variant))
    steps = *map(address, found[:5]), *found[5:]
    return compiled_kernel().entry_point, steps, *map(picker, names_of(variant[0]))


def launch(
    operation: Operation,
    element: np.dtype[Any],
    per_channel: np.dtype[Any],
    shape: tuple[int, ...],
    arrays: Mapping[str, Any],
    settings: tuple[float, ...],
    thread_count: Callable[[], int] = int,
) -> None:
    """Run an operation on arrays whose types and shapes the caller has checked.

    Args:
        element: The type of the full-size arrays.
        per_channel: The type of the per-channel arrays that are not statistics.
        shape: As `kernel.run` takes it.
        arrays: By name, as `kernel.Operands` has them, with None for one that is absent.
        thread_count: Gives the most threads to use, or 0 for Numba's setting.
    """
    outer, channels, inner, _, rows = shape
    if not channels:
        return None
    absent: Names = ()
    for name in operation.inputs:
        if arrays[name] is None:
            absent += (name,)
    run, steps, inputs, outputs, given, written = _prepared(
        operation, element, per_channel, absent, is_planar(rows, inner)
    )
    mask = arrays["mask"] if operation.is_masked else None
    operands = inputs(arrays), outputs(arrays), given(arrays), written(arrays), settings, mask
    traffic = outer * channels * inner * operation.traffic
    if traffic < 2 * threads.GRAIN:
        return run(steps, operands, shape, ALONE)
    return threads.share(run, (steps, operands, shape), traffic, thread_count)
