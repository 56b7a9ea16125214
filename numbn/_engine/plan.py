"""From arrays as users hold them to dense (outer, channels, inner) work for a back end.

All that follows from shapes, strides and types is checked and decided once, in a Plan. A later
call with the same ones only allocates and launches.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from . import checks
from .arrays import FLOAT32, FLOAT64, Array, Axes, Library, Spec, adopt
from .cpu.ndarrays import fingerprint
from .maths import Operation, Work

_MOST_PLANS = 4096
_plans: dict[tuple[Any, ...], "Plan"] = {}


def plan_for(
    operation: Operation, values: tuple[Any, ...], axes: int | Axes | None, results: bool = True
) -> tuple["Plan", Sequence[Array]]:
    """Check `values`, which are the inputs, the given arrays and `out`, and plan the work."""
    written = operation.updated + 1
    key = operation, axes, results, (known := fingerprint(values, written))
    if plan := _plans.get(key):
        return plan, values

    library, arrays = adopt(operation.arguments, values, written)
    plan = plan_in(library, operation, arrays, axes, results)
    for position, replaces in plan.written:
        checks.written(library, operation.arguments, arrays, position, replaces)
    if known:
        _remember(key, plan)
    return plan, arrays


def plan_in(
    library: Library,
    operation: Operation,
    arrays: Sequence[Array],
    axes: int | Axes | None,
    results: bool = True,
) -> "Plan":
    """The plan for arrays that are known to be the library's, and not to overlap."""
    key = operation, library, axes, results, library.key(arrays)
    if (plan := _plans.get(key)) is None:
        specs = [None if array is None else library.spec(array) for array in arrays]
        channel_axis = None if axes is None else checks.integers("channel_axis", axes)
        plan = Plan(library, operation, specs, channel_axis, results)
        _remember(key, plan)
    return plan


def _remember(key: tuple[Any, ...], plan: "Plan") -> None:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = plan


def _gather(order: Axes, shape: Sequence[int], channel_axes: Axes) -> tuple[Axes, Axes, Axes]:
    """Split the axes into outer, channel and inner ones, moving as few as possible."""
    kept = tuple(axis for axis in order if axis in channel_axes)
    last = max((order.index(axis) for axis in kept if shape[axis] > 1), default=0)
    outer = tuple(axis for axis in order[:last] if axis not in kept)
    return outer, kept, tuple(axis for axis in order[last:] if axis not in kept)


class Plan:
    """One operation, on arrays of certain shapes, strides and types."""

    def __init__(
        self,
        library: Library,
        operation: Operation,
        specs: Sequence[Spec | None],
        channel_axis: Axes | None,
        results: bool,
    ) -> None:
        names, inputs = operation.arguments, len(operation.inputs)
        named = {name: spec for name, spec in zip(names, specs, strict=True) if spec}
        self.library = library
        self.channel_axes = checks.channel_axes_of(operation, named, channel_axis)
        self.written = []  # the position of each array that is written, and of the one it may be
        for position in range(len(names) - 1 - operation.updated, len(names)):
            if spec := specs[position]:
                checks.distinct_elements(names[position], spec)
                self.written.append((position, inputs - 1 if names[position] == "out" else -1))

        # The work takes the memory order of what it writes, so that nothing is copied back.
        x, out = named["x"], named.get("out")
        lead = out if out and out.is_dense(out.order) else x
        parts = _gather(lead.order, x.shape, self.channel_axes)
        outer, channels, inner = (math.prod(x.shape[axis] for axis in part) for part in parts)
        self.count = outer * inner
        order = sum(parts, ())
        channel_shape = tuple(x.shape[axis] for axis in self.channel_axes)
        channel_order = tuple(self.channel_axes.index(axis) for axis in parts[1])

        users_types = [spec.dtype for name, spec in named.items() if not name.startswith("stats.")]
        is_double = operation.precise or FLOAT64 in users_types
        result_type = FLOAT64 if is_double else FLOAT32
        make_output = library.allocator(x.shape, x.order, x.dtype)
        make_result = library.allocator(channel_shape, channel_order, result_type)
        self._makers: list[Callable[[], Array | None]] = [
            *[make_output] * (operation.outputs - bool(out)),
            *[make_result if results else lambda: None] * operation.results,
        ]

        # The back end's operands are the arguments, then the new arrays. One that is not dense in
        # the order of the work has a stand-in that is.
        self._passed = len(names) - (not out)
        self._outputs = range(len(names) - 1, len(names) - 1 + operation.outputs)
        self._copy_back = range(len(names) - 1 - operation.updated, self._outputs.stop)
        self._inputs = inputs
        self._stand_ins: dict[int, Callable[[], Array]] = {}
        new = Spec.dense(x.shape, x.order, x.dtype)
        for position, spec in enumerate([*specs[:-1], *[out or new] * operation.outputs]):
            needed = channel_order if inputs <= position < self._outputs.start else order
            if spec and not spec.is_dense(needed):
                self._stand_ins[position] = library.allocator(spec.shape, needed, spec.dtype)

        dtypes = tuple(spec and spec.dtype for spec in specs[:-1])
        result_types = (result_type if results else None,) * operation.results
        result_types += dtypes[len(dtypes) - operation.updated :]
        work = Work(
            operation, outer, channels, inner, dtypes[:inputs], dtypes[inputs:], result_types
        )
        self._launch = library.launcher(work) if channels else lambda *_: None

    def run(self, arrays: Sequence[Array], settings: Sequence[float]) -> tuple[Array, ...]:
        """The outputs, then the results."""
        operands = *arrays[: self._passed], *map(operator.call, self._makers)
        if self._stand_ins:
            self._run_on_stand_ins(operands, settings)
        else:
            self._launch(operands, settings)
        return operands[self._outputs.start :]

    def _run_on_stand_ins(self, operands: tuple[Array, ...], settings: Sequence[float]) -> None:
        """Maps work in place, so an input is rearranged into an output where one is free."""
        library, dense = self.library, list(operands)
        for position, make in self._stand_ins.items():
            if position >= self._inputs:
                dense[position] = make()
        outputs = [dense[position] for position in self._outputs]
        free = [out for out in outputs if not library.overlapping(out, operands[: self._inputs])]

        for position, make in self._stand_ins.items():
            if position < self._inputs:
                dense[position] = free.pop() if free else make()
            if position < self._outputs.start:
                library.copy(dense[position], operands[position])
        self._launch(tuple(dense), settings)
        for position in self._stand_ins:
            if position in self._copy_back:
                library.copy(operands[position], dense[position])
