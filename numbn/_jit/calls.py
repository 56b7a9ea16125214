"""One call of an operation from compiled code: check, arrange, allocate and launch."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numba.np.numpy_support import as_dtype

from .._engine import cpu
from .._engine.maths import Names, Operation, Role
from . import checks, layouts
from .layouts import arranged, copy_back, dense_stride, empty_like, member, njit
from .tuples import borrowed, each, picker, zipped


@functools.cache
def runner(operation: Operation, takes: str, gives: str) -> Any:
    """A function `run(values, channel_axis)` for compiled code.

    Args:
        takes: The names of the values: arrays, None, or settings. They may be more than it needs.
        gives: The names of what it returns. Beside the outputs and results there are "mask", as
            that was used, "channel_axis", as an ascending tuple, and "count". Any other is None.
    """

    def run(values: tuple[Any, ...], channel_axis: Any) -> tuple[Any, ...]:
        raise NotImplementedError("this is for compiled code")

    @overload(run, strict=False, jit_options={"error_model": "numpy"})
    def _(values: Any, channel_axis: Any) -> Any:
        named = dict(zip(takes.split(), values, strict=True))
        return _implementation(operation, named, channel_axis, tuple(gives.split()))

    return run


def _implementation(
    operation: Operation, named: Mapping[str, Any], channel_axis: Any, gives: Names
) -> Any:
    """The function for values of these types. All that follows from the types is settled here."""
    present = {
        name: named[name]
        for name in operation.arguments
        if named.get(name, types.none) != types.none
    }
    checks.types_fit(operation, present)
    roles, ndim, element = operation.roles, present["x"].ndim, as_dtype(present["x"].dtype)
    is_double = [
        kind.dtype == types.float64
        for name, kind in present.items()
        if roles[name] <= Role.PER_CHANNEL
    ]
    number = np.float64 if any(is_double) else np.float32

    rank = checks.channel_rank(operation, present, channel_axis)
    all_axes, channel_numbers = tuple(range(ndim)), tuple(range(rank))
    shapes_fit, are_separate = checks.shapes_fit(operation, present), checks.are_separate(operation)
    absent = tuple(name for name in operation.inputs if name not in present)
    launch = cpu.launcher(operation, element, np.dtype(number), absent)

    # The per-channel arrays come in two types, so they are arranged in two sets.
    given, written = operation.given + operation.updated, operation.results + operation.updated
    statistics, parameters, new_statistics, new_parameters = (
        tuple(name for name in names if (name in operation.stats) == is_statistic)
        for names in (given, operation.results)
        for is_statistic in (True, False)
    )
    has_out = "out" in present
    new_outputs = operation.outputs[has_out:]
    originals = (
        *named,
        *operation.outputs[:has_out],
        *new_outputs,
        *new_statistics,
        *new_parameters,
    )
    used = (
        *operation.inputs,
        *operation.outputs,
        *statistics,
        *parameters,
        *new_statistics,
        *new_parameters,
    )
    changed = tuple(
        name for name in (*operation.outputs, *written) if name in present or name not in given
    )

    def pick(*names: str) -> Any:
        return picker(originals, names)

    pick_x, pick_mask, pick_out = (
        picker(named, ["x"]),
        picker(named, ["mask"] * operation.is_masked or [""]),
        picker(named, ["out"] * has_out),
    )
    pick_full, pick_checked = (
        pick(*operation.inputs, *operation.outputs),
        picker(named, tuple(present)),
    )
    pick_statistics, pick_parameters = pick(*statistics), pick(*parameters)
    pick_new_statistics, pick_new_parameters = pick(*new_statistics), pick(*new_parameters)
    inputs, outputs, givens, writtens = (
        picker(used, names) for names in (operation.inputs, operation.outputs, given, written)
    )
    pick_changed, pick_used = pick(*changed), picker(used, changed)
    pick_settings = picker(named, operation.settings)
    limits = tuple(
        float(np.finfo(as_dtype(present[n].dtype)).max) if n in present else np.inf
        for n in operation.updated
    )
    pick_found = picker((*originals, "mask", "channel_axis", "count"), gives)
    output_numbers, statistic_numbers, parameter_numbers = (
        tuple(range(len(n))) for n in (new_outputs, new_statistics, new_parameters)
    )

    def run(owned: Any, channel_axis: Any) -> Any:
        values = borrowed(owned)
        (x,) = pick_x(values)
        kept = checks.kept_axes(channel_axis, ndim, rank)
        axes = each(layouts.nth_axis, channel_numbers, (kept,))
        channel_shape = each(member, axes, (x.shape,))
        shapes_fit(pick_checked(values), x.shape, channel_shape)

        keys = each(layouts.memory_key, all_axes, (x, all_axes))
        parts = each(layouts.part_of, all_axes, (x.shape, keys, kept))
        work_keys = each(layouts.work_key, all_axes, (parts, keys))
        sizes = each(layouts.size_of, (0, 1, 2), (x.shape, parts))
        own_strides = each(dense_stride, all_axes, (x.shape, keys))
        strides = each(dense_stride, all_axes, (x.shape, work_keys))
        channel_strides = each(
            dense_stride, channel_numbers, (channel_shape, each(member, axes, (keys,)))
        )

        made = (
            pick_out(owned)
            + each(_new_output, output_numbers, (x, own_strides))
            + each(_new_result, statistic_numbers, (channel_shape, np.float64))
            + each(_new_result, parameter_numbers, (channel_shape, number))
        )
        arrays = values + borrowed(made)
        dense = (
            each(arranged, pick_full(arrays), (strides, x.dtype))
            + each(arranged, pick_statistics(arrays), (channel_strides, np.float64))
            + each(arranged, pick_parameters(arrays), (channel_strides, number))
            + each(arranged, pick_new_statistics(arrays), (channel_strides, np.float64))
            + each(arranged, pick_new_parameters(arrays), (channel_strides, number))
        )
        (mask,) = each(
            layouts.mask_for, pick_mask(values), (x.shape, kept, work_keys, all_axes, axes)
        )
        are_separate(inputs(dense), outputs(dense), givens(dense))
        settings = pick_settings(values) + limits
        launch(sizes, inputs(dense), outputs(dense), givens(dense), writtens(dense), settings, mask)
        each(copy_back, zipped(pick_changed(arrays), pick_used(dense)), ())
        return pick_found((*owned, *made, mask, axes, sizes[0] * sizes[2]))

    return run


@njit
def _new_output(_: int, x: np.ndarray, strides: tuple[int, ...]) -> np.ndarray:
    return empty_like(x, strides)


@njit
def _new_result(_: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.empty(shape, dtype)
