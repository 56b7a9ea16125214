"""From a piece of work to at most three launches, on the caller's stream and without waiting."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ..maths import Names, Stage, picker
from ..work import Array, Work
from . import apply, reduce, solve, tiling
from .primitives import driver
from .signatures import Source, Variant
from .tables import pack_kinds


class Place(Protocol):
    """An array library on one GPU."""

    index: int  # of the device

    def spec(self, array: Array) -> Any: ...

    def address(self, array: Array) -> int: ...

    def stream(self) -> int:
        """The handle of the stream to work on now."""

    def workspace(self, nbytes: int) -> Callable[[], Array]:
        """A source of memory that nothing else uses until the stream has run the next launches."""


# A launch: of the stream, and of the addresses and settings by name.
_Kernel = Callable[[int, dict[str, Any]], None]


class _Schedule(NamedTuple):
    kernels: list[_Kernel]
    coefficients: int  # their offset in the workspace, after the partial sums
    workspace: Callable[[], Array]


def widest_pack(work: Work) -> int:
    """Each interleaved lane has its own coefficients. Those of a fused second order do not fit in
    the registers eight times."""
    stages = work.routines.prepare, work.routines.map
    values = max((len(each.own) + 2 * len(each.values) for each in stages if each), default=0)
    is_heavy = work.operation.activation or values > 17
    return tiling.PACK // 2 if is_heavy and work.operands["x"].dtype.itemsize == 2 else tiling.PACK


class Launcher:
    """Runs one piece of work, again and again."""

    def __init__(self, work: Work, place: Place) -> None:
        self._work, self._place, operation = work, place, work.operation
        self._schedules: dict[int, _Schedule] = {}  # by the arrays' alignment
        self._widest = widest_pack(work)
        self._full_size = picker((*operation.inputs, *operation.outputs))
        self._places = [(name, each.slot, each.offset) for name, each in work.operands.items()]
        self._absent = dict.fromkeys((*operation.arguments, *operation.results, "mask"), 0)

    def __call__(self, arrays: Sequence[Array | None], settings: Sequence[float]) -> None:
        place, named = (
            self._place,
            self._absent | dict(zip(self._work.settings, settings, strict=False)),
        )
        for name, slot, offset in self._places:
            named[name] = place.address(arrays[slot]) + offset
        alignment = math.gcd(self._widest, *self._full_size(named))

        if (schedule := self._schedules.get(alignment)) is None:
            with driver.using(place.index):
                schedule = self._schedules[alignment] = self._schedule(alignment)
        # The library may switch devices as it allocates, so this comes before the context is set.
        stream, workspace = place.stream(), schedule.workspace()
        named["partials"] = partials = place.address(workspace)
        named["coefficients"] = partials + schedule.coefficients
        with driver.using(place.index):
            for kernel in schedule.kernels:
                kernel(stream, named)

    def _schedule(self, alignment: int) -> _Schedule:
        work, limits = self._work, driver.LIMITS
        operation, outer, channels, inner, operands, _ = work
        gauge, prepare, terms, merge, solving, mapping = work.routines
        itemsize = operands["x"].dtype.itemsize
        layout = tiling.for_data(limits, outer, channels, inner, itemsize, alignment)
        partials, fields = (layout.partials, len(merge.gives)) if merge else (0, 0)
        kernels: list[_Kernel] = []

        def add(source: Source, grid: tiling.Grid, slots: int, *arguments: Any) -> None:
            """An argument is a name, a list of names, or what is passed as it is."""
            shared = grid.shared_bytes(limits, slots, fields)
            launch = driver.prepare(source, grid.blocks, grid.threads, shared)
            getters = [_getter(each) for each in (grid.tiling, *arguments)]
            kernels.append(lambda stream, named: launch(stream, *[get(named) for get in getters]))

        def streaming(stage: Stage) -> tuple[Variant, tuple[Any, ...]]:
            form = work.element, layout.is_planar, layout.lanes, operation.is_masked
            arguments = layout.spread, channels, [*stage.values], "mask", [*stage.settings]
            return Variant(len(stage.values), *form), arguments

        def with_kinds(names: Names) -> tuple[list[str], int]:
            return [*names], pack_kinds([work.kind_of(name) for name in names])

        if prepare and terms and merge:
            variant, data = streaming(prepare)
            given = *with_kinds(gauge.own if gauge else ()), [*gauge.settings] if gauge else []
            source = reduce.source(gauge, prepare, terms, merge, variant)
            add(source, layout.grid, layout.slots, *data, "partials", *given)

        written = *operation.results, *operation.updated
        source = solve.source(merge, solving, len(written), work.working.name)
        grid = tiling.for_partials(limits, channels, partials, layout.spread)
        arrays = *with_kinds(solving.own), *with_kinds(written)
        add(source, grid, 1, "partials", "coefficients", [*solving.settings], *arrays)

        if mapping and outer * inner:
            variant, data = streaming(mapping)
            source = apply.source(mapping, variant)
            add(source, layout.grid, 0, *data, [*operation.outputs], "coefficients")

        offset = 8 * partials * fields
        nbytes = offset + 8 * channels * (len(mapping.own) if mapping else 0)
        return _Schedule(kernels, offset, self._place.workspace(nbytes))


def _getter(argument: Any) -> Callable[[dict[str, Any]], Any]:
    if isinstance(argument, list):
        return picker(tuple(argument))
    return (lambda named: named[argument]) if isinstance(argument, str) else lambda _: argument
