"""From a piece of work to at most three launches, on the caller's stream and without waiting."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ..maths import Names, Stage
from ..work import MOST_SETTINGS, Array, Work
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


class _Schedule(NamedTuple):
    kernels: list[tuple[Callable[..., None], Callable[..., Any]]]  # each with what it picks
    constants: list[int]
    coefficients: int  # their offset in the workspace, after the partial sums
    workspace: Callable[[], Array]


def widest_pack(work: Work) -> int:
    """In bytes. Each interleaved lane has its own coefficients and sums. Those of a second order
    or a fused gradient fit in a thread's 255 registers four times, but seldom eight."""
    row = work.operation
    is_fused = row.activation or row.is_masked or "residual" in row.inputs
    is_heavy = "ggx" in row.inputs or (is_fused and "gy" in row.inputs)
    return tiling.PACK // 2 if is_heavy and work.operands["x"].dtype.itemsize == 2 else tiling.PACK


class Launcher:
    """Runs one piece of work, again and again.

    A call makes one list of numbers: the operands' addresses, the settings, the workspace's two
    parts, and the constants. Each kernel picks its parameters from that.
    """

    def __init__(self, work: Work, place: Place) -> None:
        self._work, self._place, operation = work, place, work.operation
        self._schedules: dict[int, _Schedule] = {}  # by the arrays' alignment
        self._widest = widest_pack(work)
        self._places = [(each.slot, each.offset) for each in work.operands.values()]
        full_size = *operation.inputs, *operation.outputs
        self._is_full_size = [name in full_size for name in work.operands]

    def __call__(self, arrays: Sequence[Array | None], settings: Sequence[float]) -> None:
        place, address = self._place, self._place.address
        numbers: list[Any] = [address(arrays[slot]) + offset for slot, offset in self._places]
        alignment = math.gcd(self._widest, *itertools.compress(numbers, self._is_full_size))
        if (schedule := self._schedules.get(alignment)) is None:
            with driver.using(place.index):
                schedule = self._schedules[alignment] = self._schedule(alignment)

        # The library may switch devices as it allocates, so this comes before the context is set.
        stream, workspace = place.stream(), schedule.workspace()
        partials = address(workspace)
        numbers += *settings, partials, partials + schedule.coefficients, *schedule.constants
        with driver.using(place.index):
            for launch, pick in schedule.kernels:
                launch(stream, pick(numbers))

    def _schedule(self, alignment: int) -> _Schedule:
        work, limits = self._work, driver.LIMITS
        operation, outer, channels, inner, operands, _ = work
        gauge, prepare, terms, merge, solving, mapping = work.routines
        itemsize = operands["x"].dtype.itemsize
        layout = tiling.for_data(limits, outer, channels, inner, itemsize, alignment)
        partials, fields = (layout.partials, len(merge.gives)) if merge else (0, 0)
        unused = [""] * (MOST_SETTINGS - len(work.settings))
        names = [*operands, *work.settings, *unused, "partials", "coefficients"]
        kernels: list[tuple[Callable[..., None], Callable[..., Any]]] = []
        constants: list[int] = []

        def position(parameter: str | int) -> int:
            """Of a name or a constant. An array that is absent has the address 0."""
            if parameter in names:
                return names.index(parameter)
            constants.append(0 if isinstance(parameter, str) else parameter)
            return len(names) + len(constants) - 1

        def add(source: Source, grid: tiling.Grid, slots: int, *parameters: str | int) -> None:
            shared = grid.shared_bytes(limits, slots, fields)
            pick = operator.itemgetter(*map(position, (*grid.tiling, *parameters)))
            kernels.append((driver.prepare(source, grid.blocks, grid.threads, shared), pick))

        def streaming(stage: Stage) -> tuple[Variant, tuple[str | int, ...]]:
            form = work.element, layout.is_planar, layout.lanes, operation.is_masked
            named = *stage.values, "mask", *stage.settings
            return Variant(len(stage.values), *form), (layout.spread, channels, *named)

        def with_kinds(arrays: Names) -> tuple[str | int, ...]:
            return *arrays, pack_kinds([work.kind_of(name) for name in arrays])

        if prepare and terms and merge:
            variant, data = streaming(prepare)
            given = (*with_kinds(gauge.own), *gauge.settings) if gauge else with_kinds(())
            source = reduce.source(gauge, prepare, terms, merge, variant)
            add(source, layout.grid, layout.slots, *data, "partials", *given)

        written = *operation.results, *operation.updated
        source = solve.source(merge, solving, len(written), work.working.name)
        grid = tiling.for_partials(limits, channels, partials, layout.spread)
        arrays = *with_kinds(solving.own), *with_kinds(written)
        add(source, grid, 1, "partials", "coefficients", *solving.settings, *arrays)

        if mapping and outer * inner:
            variant, data = streaming(mapping)
            source = apply.source(mapping, variant)
            add(source, layout.grid, 0, *data, *operation.outputs, "coefficients")

        offset = 8 * partials * fields
        nbytes = offset + 8 * channels * (len(mapping.own) if mapping else 0)
        return _Schedule(kernels, constants, offset, self._place.workspace(nbytes))
