"""The table of operations: all that a back end needs to know to run one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from . import formulas
from .formulas import Reals, Solution


class Reduction(NamedTuple):
    """Which sums an operation takes over each channel."""

    terms: Callable[..., Reals]
    merge: Callable[..., Reals]
    size: int  # how many terms
    finds_mean: bool = False  # if not, the pivot is the first given value, rounded


class Map(NamedTuple):
    """How an operation makes its full-size outputs."""

    function: Callable[..., Reals]
    coefficients: int
    outputs: int = 1


@dataclass(frozen=True, eq=False)
class Operation:
    """Reduce, solve, map. Either end may be missing.

    A back end gets the arrays in this order: inputs, given, outputs, results, updated.
    """

    name: str
    inputs: tuple[str, ...]  # full-size arrays, x first
    given: tuple[str, ...]  # per-channel arrays
    reduction: Reduction | None
    solve: Callable[..., Solution]
    map: Map | None
    results: int = 0  # new per-channel arrays
    updated: int = 0  # how many of the last given arrays `solve` also rewrites
    precise: bool = False  # are the results float64, whatever the arguments are?

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        return *self.inputs, *self.given, "out"

    @property
    def outputs(self) -> int:
        return self.map.outputs if self.map else 0


class Work(NamedTuple):
    """An operation on dense (outer, channels, inner) arrays. None stands for an absent array."""

    operation: Operation
    outer: int
    channels: int
    inner: int
    inputs: tuple[np.dtype[Any] | None, ...]  # the outputs have the type of the first
    given: tuple[np.dtype[Any] | None, ...]
    results: tuple[np.dtype[Any] | None, ...]  # the updated arrays included


def absent_value(name: str) -> float:
    """What an argument of None stands for."""
    return 1.0 if name == "gamma" else 0.0


MOMENT_SUMS = Reduction(formulas.moment_terms, formulas.merge_moments, 2, finds_mean=True)
GRADIENT_SUMS = Reduction(formulas.gradient_terms, formulas.merge_gradient, 2)
SECOND_ORDER_SUMS = Reduction(formulas.second_order_terms, formulas.merge_second_order, 5)

_NORMALIZE = Map(formulas.map_normalize, 3)
_STATS = ("stats.mean", "stats._residual", "stats.inv_std")

MOMENTS = Operation(
    "moments", ("x",), (), MOMENT_SUMS, formulas.solve_moments, None, results=3, precise=True
)
FORWARD = Operation(
    "forward",
    ("x",),
    ("gamma", "beta", "running_mean", "running_var"),
    MOMENT_SUMS,
    formulas.solve_forward,
    _NORMALIZE,
    results=4,
    updated=2,
    precise=True,
)
BACKWARD = Operation(
    "backward",
    ("x", "gy"),
    (*_STATS, "gamma"),
    GRADIENT_SUMS,
    formulas.solve_backward,
    Map(formulas.map_backward, 6),
    results=2,
)
SECOND_ORDER = Operation(
    "second_order",
    ("x", "gy", "ggx"),
    (*_STATS, "gamma", "gggamma", "ggbeta"),
    SECOND_ORDER_SUMS,
    formulas.solve_second_order,
    Map(formulas.map_second_order, 11, outputs=2),
    results=1,
)
FIXED_FORWARD = Operation(
    "fixed_forward",
    ("x",),
    ("mean", "var", "gamma", "beta"),
    None,
    formulas.solve_fixed_forward,
    _NORMALIZE,
)
FIXED_BACKWARD = Operation(
    "fixed_backward",
    ("x", "gy"),
    ("mean", "var", "gamma"),
    GRADIENT_SUMS,
    formulas.solve_fixed_backward,
    Map(formulas.map_fixed_backward, 1),
    results=4,
)
FIXED_SECOND_ORDER = Operation(
    "fixed_second_order",
    ("x", "gy", "ggx"),
    ("mean", "var", "gamma", "gggamma", "ggbeta", "ggmean", "ggvar"),
    SECOND_ORDER_SUMS,
    formulas.solve_fixed_second_order,
    Map(formulas.map_fixed_second_order, 6, outputs=2),
    results=3,
)
