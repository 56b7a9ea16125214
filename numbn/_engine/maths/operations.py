"""Every operation, as data. A call and both back ends derive all that they need from that."""

import enum
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from . import formulas as f
from . import sums
from .sums import Named

Names = tuple[str, ...]
Formula = Callable[..., Named]

REQUIRED = "x", "mean", "var"  # any other argument may be None


class Reduction(NamedTuple):
    """Which sums an operation takes over each channel. They come with `m`, the count of values."""

    # At most quadratic in the data, and with x only as x − pivot, as the CUDA back end requires.
    # Anything else, such as an activation's derivative, belongs in the map's formulas: the terms
    # see what those have made.
    terms: Formula
    finds_mean: bool = False  # if not, the solve finds the pivot before any sum is taken


class Role(enum.IntEnum):
    """The kinds of array that an operation takes and gives."""

    FULL_SIZE = 0
    PER_CHANNEL = 1
    STATISTIC = 2  # per channel, and float64 whatever the user's types are
    OTHER = 3  # the mask, and per-channel arrays with several rows


@dataclass(frozen=True, eq=False)
class Operation:
    """Reduce, solve, map. Either end may be missing."""

    name: str
    inputs: Names  # full-size arrays
    given: Names = ()  # per-channel arrays
    updated: Names = ()  # per-channel arrays that are also rewritten
    settings: Names = ()  # numbers that all channels share
    outputs: Names = ()  # new full-size arrays
    results: Names = ()  # new per-channel arrays

    reduction: Reduction | None = None
    solve: tuple[Formula, ...] = ()
    map: tuple[Formula, ...] = ()

    stats: Names = ()  # which given arrays or results are float64 whatever the user's types are
    in_place: str | None = None  # the input that `out`, for the first output, may be
    activation: str | None = None
    is_masked: bool = False
    is_bundled: bool = False  # are the stats the rows of one array, named "stats"?
    per_ghost: Names = ()  # which given arrays or results have a row for each ghost batch
    updated_later: Names = ()  # given arrays that the same call goes on to rewrite
    typed_by: str = "x"  # the argument whose type the per-channel arrays are expected to have

    def extended(self, **more: Iterable[Any]) -> "Operation":
        """A copy with `more` members at the end of these fields."""
        return replace(self, **{name: (*getattr(self, name), *new) for name, new in more.items()})  # type: ignore[arg-type]

    @cached_property
    def arguments(self) -> Names:
        """The arrays that a caller passes. Those that are written come last."""
        read = *self.inputs, *["mask"] * self.is_masked, *self.carriers(self.given)
        return tuple(dict.fromkeys((*read, *self.written)))

    @cached_property
    def written(self) -> Names:
        return *self.updated, *self.updated_later, *["out"] * bool(self.in_place)

    def carriers(self, names: Names) -> Names:
        """The arrays that these operands travel in."""
        bundle = self.stats if self.is_bundled else ()
        return tuple(dict.fromkeys("stats" if name in bundle else name for name in names))

    @cached_property
    def roles(self) -> dict[str, Role]:
        return (
            dict.fromkeys((*self.inputs, *self.outputs, "out"), Role.FULL_SIZE)
            | dict.fromkeys((*self.given, *self.updated, *self.results), Role.PER_CHANNEL)
            | dict.fromkeys(self.stats, Role.STATISTIC)
            | dict.fromkeys(("mask", "stats", *self.per_ghost), Role.OTHER)
        )

    @cached_property
    def argument_roles(self) -> tuple[tuple[str, int], ...]:
        """Each argument with its role, as a plain integer, by which Python indexes faster."""
        return tuple((name, int(self.roles[name])) for name in self.arguments)

    @cached_property
    def new_results(self) -> tuple[tuple[str, bool], ...]:
        """The per-channel arrays that a call makes, each with whether it holds statistics."""
        names = self.carriers(self.results)
        return tuple((name, name in (*self.stats, "stats")) for name in names)

    @cached_property
    def pick_settings(self) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
        return picker(self.settings)

    @cached_property
    def traffic(self) -> int:
        """How many times the loops read or write an array of x's size."""
        return len(self.inputs) * (2 if self.reduction and self.outputs else 1) + len(self.outputs)

    @cached_property
    def all_settings(self) -> Names:
        """The settings, and then those that the call supplies: what each updated array can hold."""
        return *self.settings, *(f"largest_{name}" for name in self.updated)

    @cached_property
    def operands(self) -> Names:
        """All the arrays that the kernels are given, but for the mask."""
        return *self.inputs, *self.outputs, *self.given, *self.updated, *self.results


def picker(names: tuple[Any, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """A quick way from a mapping or a sequence to a tuple of these members."""
    if len(names) > 1:
        return operator.itemgetter(*names)
    return (lambda named: (named[names[0]],)) if names else lambda _: ()


@cache
def without_results(operation: Operation) -> Operation:
    return replace(operation, results=())


def absent_value(name: str) -> float:
    """What an argument of None stands for."""
    return 1.0 if name == "gamma" else 0.0


MOMENT_SUMS = Reduction(sums.moment_terms, finds_mean=True)
GRADIENT_SUMS = Reduction(sums.gradient_terms)
SECOND_ORDER_SUMS = Reduction(sums.second_order_terms)

_FOUND = "mean", "remainder", "r"
_FIXED = f.given_statistics, f.centre

MOMENTS = Operation(
    "moments",
    inputs=("x",),
    results=("m", "mean", "remainder", "var"),
    stats=("m", "mean", "remainder", "var"),
    reduction=MOMENT_SUMS,
    solve=(sums.statistics,),
)
MERGE = Operation(
    "merge",
    inputs=("x",),  # which only lends its shape
    given=("mean", "remainder", "var", "other_mean", "other_remainder", "other_var"),
    settings=("m", "other_m"),
    results=("merged_mean", "merged_remainder", "merged_var"),
    solve=(f.merged_statistics,),
)
FORWARD = Operation(
    "forward",
    inputs=("x",),
    given=("gamma", "beta"),
    updated=("running_mean", "running_var"),
    settings=("eps", "decay", "ddof"),
    outputs=("y",),
    results=(*_FOUND, "var"),
    stats=(*_FOUND, "var"),
    reduction=MOMENT_SUMS,
    solve=(sums.statistics, f.batch_statistics, f.centre, f.solve_forward, f.update_running),
    map=(f.map_forward,),
    in_place="x",
)
# Each channel counts the batches that it has taken in, and weighs them all alike.
AVERAGING_FORWARD = replace(
    FORWARD,
    name="averaging_forward",
    updated=(*FORWARD.updated, "batches"),
    settings=("eps", "ddof"),
    solve=(f.even_decay, *FORWARD.solve, f.count_batch),
)
BACKWARD = Operation(
    "backward",
    inputs=("x", "gy"),
    given=(*_FOUND, "gamma"),
    stats=_FOUND,
    outputs=("gx",),
    results=("ggamma", "gbeta"),
    reduction=GRADIENT_SUMS,
    solve=(f.centre, f.against_h, f.solve_backward),
    map=(f.map_backward,),
    in_place="gy",
)
SECOND_ORDER = Operation(
    "second_order",
    inputs=("x", "gy", "ggx"),
    given=(*_FOUND, "gamma", "gggamma", "ggbeta"),
    stats=_FOUND,
    outputs=("gx2", "ggy2"),
    results=("ggamma2", "gbeta2"),
    reduction=SECOND_ORDER_SUMS,
    solve=(f.centre, f.against_h, f.u_against_h, f.solve_second_order),
    map=(f.centre_inputs, f.map_gx2, f.map_ggy2),
)
FIXED_FORWARD = Operation(
    "fixed_forward",
    inputs=("x",),
    given=("mean", "var", "gamma", "beta"),
    settings=("eps",),
    outputs=("y",),
    solve=(*_FIXED, f.solve_forward),
    map=(f.map_forward,),
    in_place="x",
)
FIXED_BACKWARD = Operation(
    "fixed_backward",
    inputs=("x", "gy"),
    given=("mean", "var", "gamma"),
    settings=("eps",),
    outputs=("gx",),
    results=("ggamma", "gbeta", "gmean", "gvar"),
    reduction=GRADIENT_SUMS,
    solve=(*_FIXED, f.against_h, f.solve_fixed_backward),
    map=(f.map_fixed_backward,),
    in_place="gy",
)
FIXED_SECOND_ORDER = Operation(
    "fixed_second_order",
    inputs=("x", "gy", "ggx"),
    given=("mean", "var", "gamma", "gggamma", "ggbeta", "ggmean", "ggvar"),
    settings=("eps",),
    outputs=("gx2", "ggy2"),
    results=("ggamma2", "gbeta2", "gmean2", "gvar2"),
    reduction=SECOND_ORDER_SUMS,
    solve=(*_FIXED, f.against_h, f.solve_fixed_second_order),
    map=(f.map_fixed_gx2, f.map_ggy2),
)
# A training pass's output once more, from what it found: the same bits, and no side effect.
REPEAT_FORWARD = Operation(
    "repeat_forward",
    inputs=("x",),
    given=("mean", "remainder", "scale", "shift"),
    stats=("mean", "remainder", "scale", "shift"),
    outputs=("y",),
    solve=(f.centre,),
    map=(f.map_forward,),
)
