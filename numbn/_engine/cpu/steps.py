"""Compiling the steps of an operation for the types of its arrays.

A step is compiled for only the formula and the arrays that it uses, so operations share many.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
from numba import types

from ..maths import Names, Operation, Routine, Stage, precision_for, routines_of
from . import channels, interleaved, planar
from .compiling import compiled
from .formulas import Formula
from .halves import STORED_AS
from .kernel import Columns, Steps
from .passing import Absent, Group
from .tables import Table
from .tiles import Tile
from .vectors import tuple_of

_TILE = types.NamedUniTuple(types.intp, len(Tile._fields), Tile)
_NOTHING = Group(())


class Variant(NamedTuple):
    """All that an operation's machine code depends on."""

    operation: Operation
    element: Any  # NumPy's type of the full-size arrays
    per_channel: Any  # and of the per-channel arrays that are not statistics
    absent: Names  # the inputs that are None
    is_planar: bool


def names_of(operation: Operation) -> tuple[Names, Names, Names, Names]:
    """The inputs, outputs, given and written arrays, in the order of `kernel.Operands`."""
    given, written = operation.given + operation.updated, operation.results + operation.updated
    return operation.inputs, operation.outputs, given, written


def steps_of(variant: Variant) -> Steps:
    """Each step as Numba's result of compiling it, or as None if the operation lacks it."""
    of, loops = _Types(variant), planar if variant.is_planar else interleaved
    centre, prepare, terms, merge, solve, mapping = routines_of(variant.operation, of.working)
    partials = Table(types.float64, len(solve.values))
    coefficients = Table(of.number, len(mapping.own) if mapping else 0)

    formula, given, settings = of.per_channel(solve)
    written = of.vectors(names_of(variant.operation)[3])
    solving = compiled(
        channels.solve, formula, given, written, settings, _TILE, partials, coefficients
    )
    steps = Steps(None, None, None, solving, None, 0, 0, coefficients.rows)

    if mapping:
        formula, inputs, settings = of.per_element(mapping)
        arrays: tuple[Any, ...] = inputs, of.matrices(variant.operation.outputs), of.mask, settings
        tables: tuple[Any, ...] = coefficients, of.columns(mapping, 0)
        steps = steps._replace(
            apply=compiled(loops.apply, formula, *arrays, _TILE, *tables, types.boolean)
        )
    if not (prepare and terms and merge):
        return steps

    centres, sums = Table(types.float64, len(prepare.own)), Table(types.float64, len(terms.gives))
    formula, given, settings = (
        of.per_channel(centre) if centre else (types.none, _NOTHING, _NOTHING)
    )
    centring = channels.find_centres if centre else channels.sample_pivots
    arrays = _NOTHING if centre else of.matrices(("x",)), given, settings
    centring = compiled(centring, formula, *arrays, _TILE, tuple_of(types.intp, 2), centres)

    formula, inputs, settings = of.per_element(prepare, terms)
    tables = centres, sums, of.columns(prepare, sums.rows)
    reducing = compiled(loops.reduce, formula, inputs, of.mask, settings, _TILE, *tables)
    formula = Formula(merge, merge.takes, types.float64)
    merging = compiled(channels.merge, formula, types.intp, partials, partials)
    rows = int(centre is None), sums.rows, max(centres.rows, coefficients.rows)
    return Steps(centring, reducing, merging, solving, steps.apply, *rows)


class _Types:
    """The Numba types of the steps' arguments."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.operation = variant, variant.operation
        self.working = precision_for(variant.element.name)
        self.number = getattr(types, self.working.name)
        self.mask = types.Array(types.uint8, 2, "C") if self.operation.is_masked else Absent(2)

    def matrices(self, names: Names) -> Group:
        element, absent = self.variant.element, ("", *self.variant.absent)
        matrix = types.Array(STORED_AS.get(element.name) or numba.from_dtype(element), 2, "A")
        return Group([Absent(2) if name in absent else matrix for name in names])

    def vectors(self, names: Names) -> Group:
        usual, statistics = numba.from_dtype(self.variant.per_channel), self.operation.stats
        return Group([(types.float64 if name in statistics else usual)[::1] for name in names])

    def columns(self, stage: Stage, sums: int) -> Any:
        members = Table(self.number, len(stage.own)), Table(types.float64, sums), self.mask
        return types.NamedTuple(members, Columns)

    def per_channel(self, stage: Stage) -> tuple[Formula, Group, Group]:
        """A formula on channels, its given arrays and its settings."""
        given, settings = names_of(self.operation)[2], self._settings(stage)
        own = _used(given, stage.own)
        formula = Formula(stage.routine, (stage.values, own, settings), types.float64)
        return formula, self.vectors(given[: len(own)]), Group([types.float64] * len(settings))

    def per_element(
        self, stage: Stage, terms: Routine | None = None
    ) -> tuple[Formula, Group, Group]:
        """A formula on elements, its inputs and its settings."""
        inputs, settings = _used(self.operation.inputs, ("x", *stage.values)), self._settings(stage)
        formula = Formula(stage.routine, (inputs, stage.own, settings), self.number, terms)
        return formula, self.matrices(inputs), Group([types.float64] * len(settings))

    def _settings(self, stage: Stage) -> Names:
        return _used(self.operation.all_settings, stage.settings)


def _used(names: Names, used: Sequence[str]) -> Names:
    """The names up to the last that is used, with the unused ones blank."""
    end = max((at + 1 for at, name in enumerate(names) if name in used), default=0)
    return tuple(name if name in used else "" for name in names[:end])
