"""From an operation's formulas to the functions that a back end compiles.

A routine has only the formulas that its results depend on, and takes only what those name. So
operations that differ elsewhere have equal routines, and share the kernels that are made of them.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .activations import ACTIVATIONS
from .operations import Formula, Names, Operation, Reduction
from .reals import DOUBLE, Precision, Real
from .sums import MomentSums

Reals = tuple[Real, ...]


@dataclass(frozen=True)
class Routine:
    """A function from a few tuples of values to one. The name tells all that it computes."""

    name: str
    takes: tuple[Names, ...] = field(compare=False)
    gives: Names = field(compare=False)
    function: Callable[..., Reals] = field(compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """Numba's cache keys on pickles of what a kernel refers to."""
        return {"name": self.name}


class Stage(NamedTuple):
    """A routine of three tuples, and what each holds."""

    routine: Routine
    values: Names  # a map's inputs, or a solve's sums
    own: Names  # per-channel values
    settings: Names


class Routines(NamedTuple):
    """All the steps of an operation. Those of a step that it lacks are None."""

    centring: Stage | None  # for `prepare.own`, ahead of the sums. None where the pivot is sampled
    prepare: Stage | None  # from an element to what the terms take: x first, and the pivot last
    terms: Routine | None
    merge: Routine | None  # from two blocks' sums
    solve: Stage  # gives the results, the updated arrays and then `map.own`
    map: Stage | None


@functools.cache
def _needs(formula: Formula) -> Names:
    return tuple(inspect.signature(formula).parameters)


@functools.cache
def _gives(formula: Formula) -> Names:
    """Found by trying it."""
    constants = {"working": DOUBLE, "activation": ACTIVATIONS["hardswish"]}
    with np.errstate(all="ignore"):
        return tuple(formula(*(constants.get(name, np.float64(1)) for name in _needs(formula))))


@functools.cache
def _digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes() if Path(file).is_file() else b"").hexdigest()


def _slice(chain: Sequence[Formula], wanted: Iterable[str]) -> tuple[list[Formula], set[str]]:
    """The formulas that lead to the `wanted` names, and the names that those start from."""
    kept: list[Formula] = []
    needed = set(wanted)
    for formula in reversed(chain):
        if needed.intersection(_gives(formula)):
            kept.insert(0, formula)
            needed = needed.difference(_gives(formula)).union(_needs(formula))
    return kept, needed


def _routine(
    chain: Sequence[Formula], takes: tuple[Names, ...], gives: Names, constants: dict[str, Any]
) -> Routine:
    formulas, needed = _slice(chain, gives)
    fixed = {name: value for name, value in constants.items() if name in needed}
    if unknown := needed.difference(fixed, *takes):
        raise TypeError(f"the formulas need {sorted(unknown)}, which the operation does not have")

    def function(*groups: Reals) -> Reals:
        known = fixed | {"activation": ACTIVATIONS.get(fixed.get("activation", ""))}
        for names, values in zip(takes, groups, strict=True):
            known.update(zip(names, values, strict=True))
        for formula in formulas:
            known |= formula(*(known[name] for name in _needs(formula)))
        return tuple(known[name] for name in gives)

    sources = [(each.__qualname__, _digest(each.__code__.co_filename)) for each in formulas]
    digest = hashlib.sha256(repr((sources, takes, gives, fixed)).encode()).hexdigest()[:10]
    return Routine(f"{gives[-1]}_{digest}", takes, gives, function)


def sum_names(reduction: Reduction) -> Names:
    """What a block of values leaves behind."""
    return "m", *["pivot"] * reduction.finds_mean, *_gives(reduction.terms)


def _merge(reduction: Reduction) -> Routine:
    def merge_moments(left: Reals, right: Reals) -> Reals:
        return MomentSums(*left).merge(MomentSums(*right))

    def add(left: Reals, right: Reals) -> Reals:
        return tuple(first + second for first, second in zip(left, right, strict=True))

    names, function = sum_names(reduction), merge_moments if reduction.finds_mean else add
    return Routine(f"{function.__name__}_{len(names)}", (names, names), names, function)


@functools.cache
def routines_of(operation: Operation, working: Precision) -> Routines:
    constants = {"working": working, "activation": operation.activation}
    settings = operation.all_settings
    inputs, given = operation.inputs, (*operation.given, *operation.updated)

    def stage(chain: Sequence[Formula], values: Names, own: Names, gives: Names) -> Stage:
        needed = _slice(chain, gives)[1].union(sums)
        takes = [tuple(filter(needed.__contains__, group)) for group in (values, own, settings)]
        return Stage(_routine(chain, tuple(takes), gives, constants), *takes)

    def coefficients(wanted: Names) -> Names:
        needed = _slice(operation.map, wanted)[1].difference(inputs, settings, constants)
        return tuple(sorted(needed, key=lambda name: (name != "pivot", name)))

    centring = prepare = terms = merge = mapping = None
    sums: Names = ()
    if reduction := operation.reduction:
        taken = tuple(name for name in _needs(reduction.terms) if name not in constants)
        sums, merge = sum_names(reduction), _merge(reduction)
        terms = _routine([reduction.terms], (taken,), _gives(reduction.terms), constants)
        prepare = stage(operation.map, inputs, coefficients(taken), taken)
        if not reduction.finds_mean:
            centring = stage(operation.solve, (), given, prepare.own)
    if operation.outputs:
        mapping = stage(operation.map, inputs, coefficients(operation.outputs), operation.outputs)

    found = *operation.results, *operation.updated, *(mapping.own if mapping else ())
    solve = stage(operation.solve, sums, given, found)
    return Routines(centring, prepare, terms, merge, solve, mapping)
