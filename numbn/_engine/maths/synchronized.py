"""The training operations cut in two, so that processes can merge their sums in between.

The first half of each only reduces. The second only maps, and its first given arrays are the
merged sums, laid out as the whole operation's `solve` expects them.
"""

from collections.abc import Callable
from dataclasses import replace

from . import formulas
from .formulas import Reals, Rounding, Settings, Solution, against_h, formula, split
from .operations import BACKWARD, FORWARD, SECOND_ORDER, Operation


@formula
def solve_forward(sums: Reals, given: Reals, settings: Settings, rounded: Rounding) -> Solution:
    return formulas.solve_forward(given[:4], given[4:], settings, rounded)


@formula
def solve_gradient_sums(
    sums: Reals, given: Reals, settings: Settings, rounded: Rounding
) -> Solution:
    """Σg, Σge and Σgh."""
    mean, residual, r = given[:3]
    return (sums[2], sums[3], against_h(sums[2], sums[3], split(mean, residual, rounded)[1], r)), ()


@formula
def solve_backward(sums: Reals, given: Reals, settings: Settings, rounded: Rounding) -> Solution:
    return (), formulas.solve_backward(given[:4], given[4:], settings, rounded)[1]


@formula
def solve_second_order_sums(
    sums: Reals, given: Reals, settings: Settings, rounded: Rounding
) -> Solution:
    """Σg, Σge, Σgh, Σu, Σue, Σuh and Σug."""
    of_g = solve_gradient_sums(sums[:4], given, settings, rounded)[0]
    of_u = solve_gradient_sums(sums[2:6], given, settings, rounded)[0]
    return (*of_g, *of_u, sums[6]), ()


@formula
def solve_second_order(
    sums: Reals, given: Reals, settings: Settings, rounded: Rounding
) -> Solution:
    """Each process has a ggamma of its own, and so an `a` of its own. Where those differ, gx2
    gains r(skew_g + h·skew_gh), with skew_v = a⟨v⟩ − ⟨av⟩."""
    own = formulas.solve_second_order(given[:7], given[7:13], settings, rounded)[1]
    mean, residual, r = given[7:10]
    skew_g, skew_gh = given[13:]
    x_h = own[6] + r * skew_gh
    x_constant = own[7] + r * (skew_g - skew_gh * r * split(mean, residual, rounded)[1])
    return (), (*own[:6], x_h, x_constant, *own[8:])


def _first_half(whole: Operation, solve: Callable[..., Solution], results: int) -> Operation:
    name, stats = f"{whole.name}_sums", whole.given[:3]
    return replace(
        whole, name=name, given=stats, solve=solve, map=None, results=results, precise=True
    )


def _second_half(
    whole: Operation, solve: Callable[..., Solution], results: int, *more: str
) -> Operation:
    assert whole.reduction
    sums = ("count", "pivot", *(f"sums[{term}]" for term in range(whole.reduction.size)))
    name, given = f"{whole.name}_map", (*sums, *whole.given, *more)
    return replace(whole, name=name, given=given, reduction=None, solve=solve, results=results)


FORWARD_MAP = _second_half(FORWARD, solve_forward, FORWARD.results)
BACKWARD_SUMS = _first_half(BACKWARD, solve_gradient_sums, 3)
BACKWARD_MAP = _second_half(BACKWARD, solve_backward, 0)
SECOND_ORDER_SUMS = _first_half(SECOND_ORDER, solve_second_order_sums, 7)
SECOND_ORDER_MAP = _second_half(SECOND_ORDER, solve_second_order, 0, "skew_g", "skew_gh")
