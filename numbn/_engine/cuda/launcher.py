"""From a piece of work to at most three launches, on the caller's stream and without waiting."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ..arrays import Array, Spec
from ..maths import Settings, Work, absent_value
from . import apply, reduce, solve, tiling
from .primitives import driver
from .signatures import Source, Variant, working
from .tables import pack_kinds


class Place(Protocol):
    """An array library on one GPU."""

    index: int  # of the device

    def spec(self, array: Array) -> Spec: ...

    def address(self, array: Array) -> int: ...

    def stream(self) -> int:
        """The handle of the stream to work on now."""

    def workspace(self, nbytes: int) -> Callable[[], Array]:
        """A source of memory that nothing else uses until the stream has run the next launches."""


class _Schedule(NamedTuple):
    reduce: Callable[..., None] | None
    solve: Callable[..., None]
    apply: Callable[..., None] | None
    data: tuple[tiling.Tiling, int, int]  # the first arguments of reduce and of apply
    partials: tiling.Tiling
    coefficients: int  # their offset in the workspace, after the partial sums
    workspace: Callable[[], Array]


def _kind(dtype: Any, name: str = "") -> str | float:
    return absent_value(name) if dtype is None else dtype.name


class Launcher:
    """Runs one piece of work, again and again."""

    def __init__(self, work: Work, place: Place) -> None:
        self._work, self._place = work, place
        self._schedules: dict[int, _Schedule] = {}  # by the arrays' alignment

        operation = work.operation
        given = zip(operation.given, work.given, strict=True)
        self._given_kinds = pack_kinds([_kind(dtype, name) for name, dtype in given])
        self._result_kinds = pack_kinds([_kind(dtype) for dtype in work.results])
        self._given = len(work.inputs)  # where these start among the arrays
        self._outputs = self._given + len(work.given)
        self._results = self._outputs + operation.outputs

    def __call__(self, arrays: Sequence[Array | None], settings: Sequence[float]) -> None:
        place = self._place
        addresses = tuple([0 if array is None else place.address(array) for array in arrays])
        inputs, given = addresses[: self._given], addresses[self._given : self._outputs]
        outputs = addresses[self._outputs : self._results]
        results = addresses[self._results :] + given[len(given) - self._work.operation.updated :]
        alignment = math.gcd(tiling.PACK, *inputs, *outputs)

        if (schedule := self._schedules.get(alignment)) is None:
            with driver.using(place.index):
                schedule = self._schedules[alignment] = self._schedule(alignment)
        # The library may switch devices as it allocates, so this comes before the context is set.
        stream, workspace = place.stream(), schedule.workspace()
        partials = place.address(workspace)
        coefficients = partials + schedule.coefficients

        with driver.using(place.index):
            if schedule.reduce:
                mean = given[0] if given else 0
                schedule.reduce(stream, *schedule.data, inputs, partials, mean, self._given_kinds)
            parameters = given, self._given_kinds, results, self._result_kinds
            tables = schedule.partials, partials, coefficients
            schedule.solve(stream, *tables, Settings(*settings), *parameters)
            if schedule.apply:
                schedule.apply(stream, *schedule.data, inputs, outputs, coefficients)

    def _schedule(self, alignment: int) -> _Schedule:
        operation, outer, channels, inner, inputs, *_ = self._work
        reduction, mapping, limits = operation.reduction, operation.map, driver.LIMITS
        dtype: Any = inputs[0]
        layout = tiling.for_data(limits, outer, channels, inner, dtype.itemsize, alignment)
        partials, fields = (layout.partials, 2 + reduction.size) if reduction else (0, 0)
        solving = tiling.for_partials(limits, channels, partials, layout.spread)

        def prepare(source: Source, grid: tiling.Grid, slots: int) -> Callable[..., None]:
            shared = grid.shared_bytes(limits, slots, fields)
            return driver.prepare(source, grid.blocks, grid.threads, shared)

        variant = Variant(len(inputs), dtype.name, layout.is_planar, layout.lanes)
        first = third = None
        if reduction:
            first = prepare(reduce.source(reduction, variant), layout.grid, layout.slots)
        second = prepare(solve.source(operation, working(dtype.name)), solving, 1)
        if mapping and outer * inner:
            third = prepare(apply.source(mapping, variant), layout.grid, 0)

        offset = 8 * partials * fields
        nbytes = offset + 8 * channels * (mapping.coefficients if mapping else 0)
        data = layout.grid.tiling, layout.spread, channels
        workspace = self._place.workspace(nbytes)
        return _Schedule(first, second, third, data, solving.tiling, offset, workspace)
