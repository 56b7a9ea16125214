"""From arrays as users hold them to (outer, channels, inner) work for a back end.

All that follows from shapes, strides and types is checked and decided once, in a Plan. A later
call with the same ones only allocates and launches.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._common import float_types
from . import checks
from .arrays import BOOL, FLOAT32, FLOAT64, Array, Axes, Library, Spec, adopt
from .cpu.ndarrays import fingerprint
from .maths import Operation, picker
from .work import MOST_SETTINGS, Operand, Work

Named = Mapping[str, Any]  # arrays and settings. It may hold more than an operation needs

_MOST_PLANS = 4096
_plans: dict[tuple[Any, ...], "Plan"] = {}


def plan_for(
    operation: Operation, named: Named, axes: int | Axes | None, results: bool = True
) -> tuple["Plan", Sequence[Array]]:
    """Check an operation's arguments, and plan the work. Also returns them, as arrays."""
    values, written = operation.pick_arguments(named), len(operation.written)
    key = operation, axes, results, (known := fingerprint(values, written))
    if plan := _plans.get(key):
        return plan, values

    library, arrays = adopt(operation.arguments, values, written)
    plan = plan_in(library, operation, arrays, axes, results)
    checks.written(library, operation, arrays)
    if known:
        _remember(key, plan)
    return plan, arrays


def run(operation: Operation, named: Named, axes: int | Axes | None) -> dict[str, Array]:
    """An operation's outputs and results, by name."""
    plan, arrays = plan_for(operation, named, axes)
    return plan.run(arrays, named)


def plan_in(
    library: Library,
    operation: Operation,
    arrays: Sequence[Array],
    axes: int | Axes | None,
    results: bool = True,
    order_of: Callable[[Array], Axes] | None = None,
) -> "Plan":
    """The plan for arrays that are known to be the library's, and not to overlap.

    `order_of` gives the memory order of new outputs, from x's shape and strides.
    """
    key = operation, library, axes, results, order_of, library.key(arrays)
    if (plan := _plans.get(key)) is None:
        pairs = zip(operation.arguments, arrays, strict=True)
        specs = {name: library.spec(array) for name, array in pairs if array is not None}
        channel_axis = None if axes is None else checks.integers("channel_axis", axes)
        order = order_of(arrays[operation.arguments.index("x")]) if order_of else None
        plan = Plan(library, operation, specs, channel_axis, results, order)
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
    """One operation, on arrays of certain shapes, strides and types.

    A launch gets the arguments and then the new arrays, each in a *slot*. An array that does not
    lie as the work needs it has a *stand-in* that does.

    Args:
        results: Whether the results are wanted.
        order: The memory order of new outputs. By default it is x's.
    """

    def __init__(
        self,
        library: Library,
        operation: Operation,
        specs: dict[str, Spec],
        channel_axis: Axes | None,
        results: bool,
        order: Axes | None,
    ) -> None:
        self.library, self.operation = library, operation
        specs |= _rows_of(operation, specs.pop("stats")) if "stats" in specs else {}
        self.channel_axes = axes = checks.channel_axes_of(operation, specs, channel_axis)
        for name in filter(specs.__contains__, operation.written):
            checks.distinct_elements(name, specs[name])

        # The work takes the memory order of what it writes, so that nothing is copied back.
        x, out = specs["x"], specs.get("out")
        new = Spec.dense(x.shape, order or x.order, x.dtype)
        lead = out.order if out and out.is_dense(out.order) else order or x.order
        self._outer, kept, inner = parts = _gather(lead, x.shape, axes)
        self._row, self._channel_order = (*kept, *inner), tuple(map(axes.index, kept))
        rows, channels, width = (math.prod(x.shape[axis] for axis in part) for part in parts)
        self.count = rows * width

        self._slots = {name: slot for slot, name in enumerate(operation.arguments)}
        self._makers: list[Callable[[], Array]] = []
        self._stand_ins: dict[str, Callable[[], Array]] = {}
        make_output = library.allocator(x.shape, order or x.order, x.dtype)  # which staggers them
        for name in operation.outputs:
            if out and name == operation.outputs[0]:
                self._slots[name], specs[name] = self._slots["out"], specs.pop("out")
            else:
                specs[name] = new
                self._add(name, make_output)
        if results:
            specs |= self._add_results(specs, tuple(x.shape[axis] for axis in axes))
        if "mask" in specs:
            self._mask = checks.mask_view(specs["mask"], x.shape, axes)
        operands = {name: self._operand(name, spec) for name, spec in specs.items()}

        made = *operation.outputs, *operation.carriers(operation.results) * results
        self._made = *made, *["mask"] * ("mask" in specs)
        self._pick_made = picker(tuple(self._slots[name] for name in self._made))
        self._pick_settings = picker(operation.settings)
        limits = [_largest(specs.get(name)) for name in operation.updated]
        self._last_settings = (*limits, *[0.0] * MOST_SETTINGS)[
            : MOST_SETTINGS - len(operation.settings)
        ]
        work = Work(
            operation, rows, channels, width, operands, (*operation.settings, *operation.limits)
        )
        self._launch = library.launcher(work) if channels else lambda *_: None

    def _add(self, name: str, make: Callable[[], Array]) -> None:
        self._slots[name] = len(self.operation.arguments) + len(self._makers)
        self._makers.append(make)

    def _add_results(self, specs: Mapping[str, Spec], shape: tuple[int, ...]) -> dict[str, Spec]:
        operation, order = self.operation, self._channel_order
        users = [spec.dtype for name, spec in specs.items() if name not in operation.stats]
        found: dict[str, Spec] = {}
        for name in operation.carriers(operation.results):
            is_double = name in (*operation.stats, "stats") or FLOAT64 in users
            form = shape, order, FLOAT64 if is_double else FLOAT32
            if name == "stats":
                form = (len(operation.stats), *shape), (0, *(1 + axis for axis in order)), FLOAT64
            self._add(name, self.library.allocator(*form))
            spec = Spec.dense(*form)
            found |= _rows_of(operation, spec) if name == "stats" else {name: spec}
        return found

    def _operand(self, name: str, spec: Spec) -> Operand:
        """Where the back end finds an array, which may be in a stand-in."""
        operation, library, order = self.operation, self.library, (*self._outer, *self._row)
        (carrier,) = operation.carriers((name,))
        slot = self._slots[carrier]
        if carrier != name:
            row = operation.stats.index(name)
            return Operand(slot, spec.dtype, row * math.prod(spec.shape) * spec.dtype.itemsize)
        if name == "mask":
            # A pass that finds statistics keeps a copy of its own, for the gradients.
            is_kept = "r" in operation.results and "r" in self._slots
            if is_kept or spec.dtype != BOOL or not self._mask.is_dense(order):
                self._stand_ins[name] = library.allocator(self._mask.shape, order, BOOL)
            return Operand(slot, BOOL)
        if name not in (*operation.inputs, *operation.outputs):
            if not spec.is_dense(self._channel_order):
                self._stand_ins[name] = library.allocator(
                    spec.shape, self._channel_order, spec.dtype
                )
            return Operand(slot, spec.dtype)

        may_have_gaps = name in operation.inputs and not library.is_gpu
        pitch = (
            spec.pitch(self._outer, self._row) if may_have_gaps or spec.is_dense(order) else None
        )
        if pitch is None:
            self._stand_ins[name] = library.allocator(spec.shape, order, spec.dtype)
            pitch = spec.dtype.itemsize * math.prod(spec.shape[axis] for axis in self._row)
        return Operand(slot, spec.dtype, pitch=pitch)

    def run(self, arrays: Sequence[Array], named: Named) -> dict[str, Array]:
        """The outputs, the results and the mask as it was used. `named` holds the settings."""
        slots = *arrays, *map(operator.call, self._makers)
        settings = self._pick_settings(named) + self._last_settings
        if self._stand_ins:
            slots = self._run_on_stand_ins(slots, settings)
        else:
            self._launch(slots, settings)
        return dict(zip(self._made, self._pick_made(slots)))  # noqa: B905 (a keyword costs time)

    def _run_on_stand_ins(
        self, slots: tuple[Array, ...], settings: tuple[float, ...]
    ) -> tuple[Array, ...]:
        """Maps work in place, so an input is rearranged into an output where one is free."""
        library, operation, place, dense = self.library, self.operation, self._slots, list(slots)
        for name, make in self._stand_ins.items():
            if name not in operation.inputs:
                dense[place[name]] = make()
        free: list[Array] = []
        if not self._stand_ins.keys().isdisjoint(operation.inputs):
            inputs = [slots[place[name]] for name in operation.inputs]
            outputs = [dense[place[name]] for name in operation.outputs]
            free = [output for output in outputs if not library.overlapping(output, inputs)]

        for name, make in self._stand_ins.items():
            slot = place[name]
            if name in operation.inputs:
                dense[slot] = free.pop() if free else make()
            if name == "mask":
                library.copy_mask(dense[slot], slots[slot], self._mask)
            elif name not in operation.outputs:
                library.copy(dense[slot], slots[slot])
        self._launch(tuple(dense), settings)

        for name in self._stand_ins.keys() & {*operation.updated, *operation.outputs}:
            library.copy(slots[place[name]], dense[place[name]])
            dense[place[name]] = slots[place[name]]
        return tuple(dense)


def _rows_of(operation: Operation, bundle: Spec) -> dict[str, Spec]:
    """Those rows of a bundle that the operation uses."""
    is_dense = bundle.is_dense(tuple(range(len(bundle.shape))))
    if not is_dense or (bundle.shape[:1], bundle.dtype) != ((len(operation.stats),), FLOAT64):
        raise ValueError("stats is not laid out as the forward pass left it")
    used = {*operation.given, *operation.results}.intersection(operation.stats)
    return dict.fromkeys(used, Spec(bundle.shape[1:], bundle.strides[1:], bundle.dtype))


def _largest(spec: Spec | None) -> float:
    return float(float_types.finfo(spec.dtype).max) if spec else math.inf
