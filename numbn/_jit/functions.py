"""The public functions as `@njit` code calls them. `_functional.py` says what they do.

Each overload is given its arguments' types, and returns the function to compile for them. The
names in `takes` and `gives` are those of `_engine/maths/operations.py`.
"""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from numba.core.errors import TypingError
from numba.extending import overload, overload_method

from .. import _functional as public
from .._engine import passes
from .._engine.checks import refuse_keywords
from .._engine.maths import Fusion, fused, fusion, operations
from .._results import (
    FixedGradients,
    FixedSecondOrderGradients,
    Gradients,
    Moments,
    SecondOrderGradients,
    Stats,
)
from . import checks
from .calls import runner
from .checks import is_none
from .layouts import njit
from .results import MOMENTS, STATS, Record, maker
from .tuples import picker


def _overload(function: Callable[..., Any]) -> Callable[..., None]:
    """Numba's `overload`, for a function that is given the arguments' types by name."""

    def register(choose: Callable[[SimpleNamespace], Any]) -> None:
        def typing(*arguments: Any, **keywords: Any) -> Any:
            try:
                bound = inspect.signature(function).bind(*arguments, **keywords)
                bound.apply_defaults()
                if refused := bound.arguments.get("refused"):
                    refuse_keywords(function.__name__, refused)
            except TypeError as error:
                raise TypingError(str(error)) from None
            return choose(SimpleNamespace(**bound.arguments))

        overload(function, strict=False, prefer_literal=True)(typing)

    return register


def _fusion(activation: Any, residual: Any, mask: Any) -> Fusion:
    return Fusion(checks.activation(activation), not is_none(residual), not is_none(mask))


def _fusion_of(stats: Any, residual: Any) -> Fusion:
    if not (isinstance(stats, Record) and stats.cls is Stats):
        raise TypingError(f"stats must come from batch_norm_forward, not be {stats}")
    if stats.fusion.has_residual == is_none(residual):
        raise TypingError("residual must be that of the forward pass, or None if that had none")
    if stats.fusion.has_ghosts:
        raise TypingError("stats has ghost batches, which @njit code does not take")
    return stats.fusion


def _forward(given: SimpleNamespace, gives: str) -> tuple[Any, Fusion]:
    if is_none(given.running_mean) != is_none(given.running_var):
        raise TypingError("running_mean and running_var go together: pass both, or neither")
    if not is_none(given.ghost):
        raise TypingError("ghost is not taken in @njit code: call the function on each run")
    if not is_none(given.renorm) and is_none(given.running_mean):
        raise TypingError("renorm needs running statistics, to correct the batch's towards")
    added = _fusion(given.activation, given.residual, given.mask)
    added = added._replace(is_renormalized=not is_none(given.renorm))
    arrays = "x gamma beta running_mean running_var residual mask out"
    takes = f"{arrays} eps decay ddof slope r_max d_max"
    return runner(fused(operations.FORWARD, added), takes, gives), added


@_overload(public.batch_norm)
def _(given: SimpleNamespace) -> Any:
    run, _ = _forward(given, "y")

    def batch_norm(
        x: Any,
        gamma: Any = None,
        beta: Any = None,
        channel_axis: Any = None,
        eps: float = 1e-5,
        running_mean: Any = None,
        running_var: Any = None,
        decay: float = 0.9,
        activation: Any = None,
        residual: Any = None,
        mask: Any = None,
        out: Any = None,
        renorm: Any = None,
        ghost: None = None,
    ) -> Any:
        arrays = x, gamma, beta, running_mean, running_var, residual, mask, out
        settings = checks.eps(eps), checks.decay(decay), 1.0, checks.slope(activation)
        return run(arrays + settings + checks.renorm(renorm), channel_axis)[0]

    return batch_norm


@_overload(public.batch_norm_forward)
def _(given: SimpleNamespace) -> Any:
    run, added = _forward(given, "y " + STATS.replace("inv_std", "r"))
    make = maker(Stats, STATS, added)

    def batch_norm_forward(
        x: Any,
        gamma: Any = None,
        beta: Any = None,
        channel_axis: Any = None,
        eps: float = 1e-5,
        running_mean: Any = None,
        running_var: Any = None,
        decay: float = 0.9,
        activation: Any = None,
        residual: Any = None,
        mask: Any = None,
        out: Any = None,
        renorm: Any = None,
        ghost: None = None,
    ) -> Any:
        arrays = x, gamma, beta, running_mean, running_var, residual, mask, out
        settings = checks.eps(eps), checks.decay(decay), 1.0, checks.slope(activation)
        found = run(arrays + settings + checks.renorm(renorm), channel_axis)
        return found[0], make(found[1:])

    return batch_norm_forward


_OF_STATS = "mean remainder r scale shift slope mask ratio offset"


@njit
def _of_stats(stats: Any) -> Any:
    return (
        stats.mean,
        stats.remainder,
        stats.inv_std,
        stats.scale,
        stats.shift,
        stats.slope,
        stats.mask,
        stats.ratio,
        stats.offset,
    )


@_overload(public.batch_norm_backward)
def _(given: SimpleNamespace) -> Any:
    operation = fused(operations.BACKWARD, _fusion_of(given.stats, given.residual))
    run = runner(operation, f"gy x gamma residual out {_OF_STATS}", "gx ggamma gbeta gresidual")
    make = maker(Gradients, "x gamma beta residual")

    def batch_norm_backward(
        gy: Any, x: Any, gamma: Any, stats: Any, residual: Any = None, out: Any = None
    ) -> Any:
        return make(run((gy, x, gamma, residual, out, *_of_stats(stats)), stats.channel_axis))

    return batch_norm_backward


def _second_order(mode: passes.Mode, added: Fusion, ggresidual: Any, takes: str, gives: str) -> Any:
    """As `passes.second_order`: one operation, or through a curved activation two."""
    if not (is_none(ggresidual) or added.has_residual):
        raise TypingError("ggresidual must be None, since there is no residual")
    operation = fused(mode.second_order, added)
    if not added.is_curved:
        return runner(operation, takes, gives)
    # The second one takes q for gy, and adds to what the first has found.
    first = runner(operation, takes, f"q gx2 {gives}")
    names = " ".join("first_gy" if name == "gy" else name for name in takes.split())
    summed = " ".join(
        name if name in ("ggy2", "q") else name.removesuffix("2") for name in gives.split()
    )
    second = runner(fusion.adding(mode.backward, added), f"{names} gy out {gives}", summed)

    @njit
    def run(values: Any, channel_axis: Any) -> Any:
        return second(values + first(values, channel_axis), channel_axis)

    return run


@_overload(public.batch_norm_double_backward)
def _(given: SimpleNamespace) -> Any:
    added = _fusion_of(given.stats, given.residual)
    takes = f"ggx gggamma ggbeta gy x gamma residual ggresidual {_OF_STATS}"
    run = _second_order(
        passes.TRAINING, added, given.ggresidual, takes, "gx2 ggamma2 ggy2 gbeta2 q"
    )
    make = maker(SecondOrderGradients, "x gamma gy beta residual")
    pick = picker(range(5), (0, 1, 2, 3, 4 if added.has_residual else None))

    def batch_norm_double_backward(
        ggx: Any,
        gggamma: Any,
        ggbeta: Any,
        gy: Any,
        x: Any,
        gamma: Any,
        stats: Any,
        residual: Any = None,
        ggresidual: Any = None,
    ) -> Any:
        arrays = ggx, gggamma, ggbeta, gy, x, gamma, residual, ggresidual
        return make(pick(run(arrays + _of_stats(stats), stats.channel_axis)))

    return batch_norm_double_backward


_FIXED = "x gamma beta mean var residual mask eps slope"


@_overload(public.fixed_batch_norm)
def _(given: SimpleNamespace) -> Any:
    operation = fused(
        operations.FIXED_FORWARD, _fusion(given.activation, given.residual, given.mask)
    )
    run = runner(operation, f"{_FIXED} out", "y")

    def fixed_batch_norm(
        x: Any,
        gamma: Any,
        beta: Any,
        mean: Any,
        var: Any,
        channel_axis: Any = None,
        eps: float = 1e-5,
        activation: Any = None,
        residual: Any = None,
        mask: Any = None,
        out: Any = None,
    ) -> Any:
        fixed = x, gamma, beta, mean, var, residual, mask, checks.eps(eps), checks.slope(activation)
        return run((*fixed, out), channel_axis)[0]

    return fixed_batch_norm


@_overload(public.fixed_batch_norm_backward)
def _(given: SimpleNamespace) -> Any:
    operation = fused(
        operations.FIXED_BACKWARD, _fusion(given.activation, given.residual, given.mask)
    )
    run = runner(operation, f"{_FIXED} gy out", "gx ggamma gbeta gmean gvar gresidual")
    make = maker(FixedGradients, "x gamma beta mean var residual")

    def fixed_batch_norm_backward(
        gy: Any,
        x: Any,
        gamma: Any,
        mean: Any,
        var: Any,
        channel_axis: Any = None,
        eps: float = 1e-5,
        beta: Any = None,
        activation: Any = None,
        residual: Any = None,
        mask: Any = None,
        out: Any = None,
    ) -> Any:
        fixed = x, gamma, beta, mean, var, residual, mask, checks.eps(eps), checks.slope(activation)
        return make(run((*fixed, gy, out), channel_axis))

    return fixed_batch_norm_backward


@_overload(public.fixed_batch_norm_double_backward)
def _(given: SimpleNamespace) -> Any:
    added = _fusion(given.activation, given.residual, given.mask)
    takes = f"{_FIXED} gy ggx gggamma ggbeta ggmean ggvar ggresidual"
    run = _second_order(
        passes.FIXED, added, given.ggresidual, takes, "gx2 ggamma2 gmean2 gvar2 ggy2 gbeta2 q"
    )
    make = maker(FixedSecondOrderGradients, "x gamma mean var gy beta residual")
    pick = picker(range(7), (0, 1, 2, 3, 4, 5, 6 if added.has_residual else None))

    def fixed_batch_norm_double_backward(
        ggx: Any,
        gggamma: Any,
        ggbeta: Any,
        ggmean: Any,
        ggvar: Any,
        gy: Any,
        x: Any,
        gamma: Any,
        mean: Any,
        var: Any,
        channel_axis: Any = None,
        eps: float = 1e-5,
        beta: Any = None,
        activation: Any = None,
        residual: Any = None,
        ggresidual: Any = None,
        mask: Any = None,
    ) -> Any:
        fixed = x, gamma, beta, mean, var, residual, mask, checks.eps(eps), checks.slope(activation)
        cotangents = ggx, gggamma, ggbeta, ggmean, ggvar, ggresidual
        return make(pick(run((*fixed, gy, *cotangents), channel_axis)))

    return fixed_batch_norm_double_backward


@_overload(public.moments)
def _(given: SimpleNamespace) -> Any:
    operation = fused(operations.MOMENTS, Fusion(has_mask=not is_none(given.mask)))
    run, make = runner(operation, "x mask", "m mean var remainder"), maker(Moments, MOMENTS)

    def moments(x: Any, channel_axis: Any = 1, mask: Any = None) -> Any:
        found = run((x, mask), channel_axis)
        return make((int(found[0].flat[0]) if found[0].size else 0, *found[1:]))

    return moments


@overload_method(Record, "merge", strict=False)
def _(self: Any, other: Any) -> Any:
    if not all(isinstance(each, Record) and each.cls is Moments for each in (self, other)):
        raise TypingError(f"only a Moments merges, with another; these are {self} and {other}")
    takes = "x m mean var remainder other_m other_mean other_var other_remainder"
    run = runner(operations.MERGE, takes, "merged_mean merged_var merged_remainder")
    make, axes = maker(Moments, MOMENTS), tuple(range(self.members["mean"].ndim))

    def merge(self: Any, other: Any) -> Any:
        own = self.count, self.mean, self.var, self._residual
        others = other.count, other.mean, other.var, other._residual
        return make((self.count + other.count, *run((self.mean, *own, *others), axes)))

    return merge
