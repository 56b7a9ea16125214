"""Renormalization and ghost batches, as changes to a training operation.

Renormalization (Ioffe 2017) gives y = γ(ratio·h + offset) + β. No gradient passes through the ratio
or the offset, so it is the plain norm with γ·ratio for γ and β + γ·offset for β.

With ghost batches (Hoffer et al. 2017), each run of samples is a batch of its own. A pass then has
statistics and results for each ghost, and a small second operation pools those.
"""

import functools
from dataclasses import replace

from . import formulas, sums
from .activations import clamp
from .operations import Formula, Operation, Reduction
from .reals import Real, sqrt
from .sums import Named

_CORRECTIONS = "ratio", "offset"


def corrections(
    mean: Real,
    remainder: Real,
    var: Real,
    running_mean: Real,
    running_var: Real,
    eps: Real,
    r_max: Real,
    d_max: Real,
) -> Named:
    deviation = sqrt(running_var + eps)
    return {
        "ratio": clamp(sqrt(var + eps) / deviation, 1.0 / r_max, r_max),
        "offset": clamp((mean - running_mean + remainder) / deviation, -d_max, d_max),
    }


def correct_beta(gamma: Real, beta: Real, offset: Real) -> Named:
    return {"beta": beta + gamma * offset}


def correct_gamma(gamma: Real, ratio: Real) -> Named:
    return {"gamma": gamma * ratio}


def correct_ggamma(ggamma: Real, gbeta: Real, ratio: Real, offset: Real) -> Named:
    return {"ggamma": ratio * ggamma + offset * gbeta}


def correct_cotangents(gggamma: Real, ggbeta: Real, ratio: Real, offset: Real) -> Named:
    return {"gggamma": ratio * gggamma, "ggbeta": ggbeta + offset * gggamma}


def correct_ggamma2(ggamma2: Real, ratio: Real) -> Named:
    return {"ggamma2": ratio * ggamma2}


def renormalized(plain: Operation) -> Operation:
    if "gy" not in plain.inputs:
        at = plain.solve.index(sums.statistics) + 1
        correcting: tuple[Formula, ...] = corrections, correct_beta, correct_gamma
        forward = replace(plain, solve=(*plain.solve[:at], *correcting, *plain.solve[at:]))
        return forward.extended(
            settings=("r_max", "d_max"), results=_CORRECTIONS, stats=_CORRECTIONS
        )
    gradient = plain.extended(given=_CORRECTIONS, stats=_CORRECTIONS)
    if "ggx" not in plain.inputs:
        return replace(gradient, solve=(correct_gamma, *plain.solve, correct_ggamma))
    correcting = correct_gamma, correct_cotangents
    return replace(gradient, solve=(*correcting, *plain.solve, correct_ggamma2))


def in_ghosts(operation: Operation) -> Operation:
    """The running statistics are only read. `pooling` updates them."""
    if running := operation.updated:
        operation = replace(operation, updated=(), updated_later=running)
        operation = operation.extended(given=running, results=["m"], stats=["m"])
    per_ghost = dict.fromkeys((*operation.stats, *operation.results))
    return replace(operation, per_ghost=tuple(per_ghost))


def weigh_ghost(
    x: Real, ghost_remainder: Real, ghost_var: Real, ghost_m: Real, pivot: Real
) -> Named:
    """x is the ghost's mean."""
    e = x - pivot + ghost_remainder
    return {"of_e": ghost_m * e, "of_ee": ghost_m * (e * e + ghost_var)}


def pooled_terms(x: Real, ghost_m: Real, of_e: Real, of_ee: Real, pivot: Real) -> Named:
    return {"sum_m": ghost_m, "sum_e": of_e, "sum_ee": of_ee}


def pooled_count(sum_m: Real) -> Named:
    return {"m": sum_m}


@functools.cache
def pooling(forward: Operation) -> Operation:
    """From each ghost's statistics to the whole batch's, and to the running ones as in `forward`.

    The ghosts are the rows of its inputs. It is given a pivot near the mean of the batch.
    """
    of_the_map = formulas.batch_statistics, formulas.centre, formulas.solve_forward
    return Operation(
        "pooling",
        inputs=("x", "ghost_remainder", "ghost_var", "ghost_m"),
        given=("pivot",),
        updated=forward.updated,
        settings=forward.settings,
        results=("mean",),
        stats=("pivot", "mean"),
        reduction=Reduction(pooled_terms),
        solve=(pooled_count, *[each for each in forward.solve if each not in of_the_map]),
        map=(weigh_ghost,),
        typed_by="running_mean",
    )


def total_terms(x: Real, gy: Real, pivot: Real) -> Named:
    return {"total_gamma": x - pivot, "total_beta": gy}


def no_pivot() -> Named:
    return {"pivot": 0.0}


# The ghosts' gradients of gamma are the rows of x, and those of beta the rows of gy.
TOTALS = Operation(
    "totals",
    inputs=("x", "gy"),
    results=("total_gamma", "total_beta"),
    reduction=Reduction(total_terms),
    solve=(no_pivot,),
)
