"""The mathematics of batch normalization, written once for every device.

An operation has up to three steps, and a function here for each:

terms    What one element adds to its channel's sums.
solve    From a channel's sums and given values, its results and coefficients, in float64.
map      From one element and its channel's coefficients, the outputs, in working precision.

A `Real` is a number on the GPU and a vector of numbers on the CPU, so nothing here branches.

Notation: r = 1/√(var + eps), h = (x − mean)·r, k = γ·r, and g is gy. The cotangents of gx,
ggamma, gbeta, gmean and gvar are u, a, b, c and d. A channel has m values. Nothing divides by γ.

Accuracy rests on one habit. A large mean never meets a product: the loops first subtract a
*pivot*, a number near the mean that their precision holds exactly, and `solve` accounts for the
*rest* in float64. `rounded` is the function that rounds to the loops' precision.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

Real = Any
Reals = tuple[Real, ...]
Rounding = Callable[[Real], Real]
Solution = tuple[Reals, Reals]  # per-channel results, and coefficients for the map

formula = register_jitable(forceinline=True, error_model="numpy")


class Settings(NamedTuple):
    """The numbers that all channels share."""

    eps: float
    decay: float
    ddof: float  # the running variance divides by m − ddof


def where(condition: Any, chosen: Real, otherwise: Real) -> Real:
    return chosen if condition else otherwise


@overload(where, strict=False)
def _where_on_numbers(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return where if isinstance(condition, types.Boolean) else None


def sqrt(value: Real) -> Real:
    """In the CUDA simulator this runs as Python, where `math.sqrt` would raise and not give NaN."""
    return np.sqrt(value)


@overload(sqrt, strict=False, jit_options={"forceinline": True})
def _compiled_sqrt(value: Any) -> Any:
    return lambda value: math.sqrt(value)


@formula
def average(total: Real, m: Real) -> Real:
    """total / m, and 0 for an empty batch. The addend is too small to change any other m."""
    return total / (m + 1e-300)


@formula
def inverse_std(var: Real, eps: float) -> Real:
    return 1.0 / sqrt(var + eps)


@formula
def split(mean: Real, residual: Real, rounded: Rounding) -> tuple[Real, Real]:
    """mean + residual, as a pivot and the rest."""
    pivot = rounded(mean)
    return pivot, (mean - pivot) + residual


# Sums. Those of a block of values are (m, pivot, Σterm, Σterm, ...), with e = x − pivot.


@formula
def moment_terms(values: Reals, pivot: Real) -> Reals:
    e = values[0] - pivot
    return e, e * e


@formula
def gradient_terms(values: Reals, pivot: Real) -> Reals:
    x, g = values
    return g, g * (x - pivot)


@formula
def second_order_terms(values: Reals, pivot: Real) -> Reals:
    x, g, u = values
    e = x - pivot
    return g, g * e, u, u * e, u * g


@formula
def move_pivot(sums: Reals, pivot: Real) -> tuple[Real, Real]:
    """Σe and Σe² about another pivot."""
    m, old_pivot, sum_e, sum_ee = sums
    step = old_pivot - pivot
    moved = sum_e + m * step
    return moved, sum_ee + step * (sum_e + moved)


@formula
def merge_moments(left: Reals, right: Reals) -> Reals:
    """Each block has its own pivot. They meet at their joint mean, where nothing cancels."""
    m = left[0] + right[0]
    pivot = left[1] + average(left[2] + move_pivot(right, left[1])[0], m)
    left_e, left_ee = move_pivot(left, pivot)
    right_e, right_ee = move_pivot(right, pivot)
    return m, pivot, left_e + right_e, left_ee + right_ee


@formula
def merge_gradient(left: Reals, right: Reals) -> Reals:
    return left[0] + right[0], left[1], left[2] + right[2], left[3] + right[3]


@formula
def merge_second_order(left: Reals, right: Reals) -> Reals:
    with_u = left[4] + right[4], left[5] + right[5], left[6] + right[6]
    return (*merge_gradient(left, right), *with_u)


@formula
def statistics(sums: Reals) -> tuple[Real, Real, Real]:
    """The mean, the residual that float64 could not hold of it, and the variance."""
    m, pivot, sum_e, sum_ee = sums
    offset = average(sum_e, m)
    mean = pivot + offset
    return mean, (pivot - mean) + offset, average(sum_ee - sum_e * offset, m)


@formula
def moment_sums(m: Real, mean: Real, residual: Real, var: Real) -> Reals:
    """The inverse of `statistics`."""
    return m, mean, m * residual, m * (var + residual * residual)


@formula
def against_h(total: Real, total_e: Real, rest: Real, r: Real) -> Real:
    """Σvh, from Σv and Σve."""
    return r * (total_e - rest * total)


@formula
def solve_moments(sums: Reals, given: Reals, settings: Settings, rounded: Rounding) -> Solution:
    return statistics(sums), ()


# Normalization: y = γh + β


@formula
def map_normalize(values: Reals, coefficients: Reals) -> Reals:
    pivot, k, constant = coefficients
    return (k * (values[0] - pivot) + constant,)


@formula
def solve_fixed_forward(
    sums: Reals, given: Reals, settings: Settings, rounded: Rounding
) -> Solution:
    mean, var, gamma, beta = given
    pivot, rest = split(mean, 0.0, rounded)
    k = gamma * inverse_std(var, settings.eps)
    return (), (pivot, k, beta - k * rest)


@formula
def solve_forward(sums: Reals, given: Reals, settings: Settings, rounded: Rounding) -> Solution:
    gamma, beta, running_mean, running_var = given
    eps, decay, ddof = settings
    m = sums[0]
    mean, residual, var = statistics(sums)
    r = inverse_std(var, eps)
    pivot, rest = split(mean, residual, rounded)
    k = where(var == 0.0, 0.0 * gamma, gamma * r)  # a constant channel gives β, even with eps 0

    estimate = var * m / where(m > ddof, m - ddof, 1.0)
    usable = (m > 0.0) & (estimate < math.inf)
    running_mean = where(usable, decay * running_mean + (1.0 - decay) * mean, running_mean)
    running_var = where(usable, decay * running_var + (1.0 - decay) * estimate, running_var)
    return (mean, residual, var, r, running_mean, running_var), (pivot, k, beta - k * rest)


# Gradient with batch statistics: gx = k(g − ⟨g⟩ − h⟨gh⟩)


@formula
def map_backward(values: Reals, coefficients: Reals) -> Reals:
    x, g = values
    pivot, r, g_pivot, per_g, per_h, constant = coefficients
    return (per_g * (g - g_pivot) + (per_h * ((x - pivot) * r) + constant),)


@formula
def solve_backward(sums: Reals, given: Reals, settings: Settings, rounded: Rounding) -> Solution:
    m, _, sum_g, sum_ge = sums
    mean, residual, r, gamma = given
    pivot, rest = split(mean, residual, rounded)
    sum_gh = against_h(sum_g, sum_ge, rest, r)
    g_pivot, g_rest = split(average(sum_g, m), 0.0, rounded)
    k = gamma * r
    per_h = -k * average(sum_gh, m)
    return (sum_gh, sum_g), (pivot, r, g_pivot, k, per_h, -k * g_rest - per_h * rest * r)


# Second order with batch statistics:
#   gx2  = r[A(g − ⟨g⟩) + B(u − ⟨u⟩) − h(kP + A⟨gh⟩ + B⟨uh⟩)]
#   ggy2 = k(u − ⟨u⟩) + Ah + b


@formula
def map_second_order(values: Reals, coefficients: Reals) -> Reals:
    pivot, r, g_pivot, u_pivot, x_g, x_u, x_h, x_constant, y_u, y_h, y_constant = coefficients
    h, g, u = (values[0] - pivot) * r, values[1] - g_pivot, values[2] - u_pivot
    return x_g * g + (x_u * u + (x_h * h + x_constant)), y_u * u + (y_h * h + y_constant)


@formula
def solve_second_order(
    sums: Reals, given: Reals, settings: Settings, rounded: Rounding
) -> Solution:
    m, _, sum_g, sum_ge, sum_u, sum_ue, sum_ug = sums
    mean, residual, r, gamma, a, b = given
    pivot, rest = split(mean, residual, rounded)
    g, gh = average(sum_g, m), average(against_h(sum_g, sum_ge, rest, r), m)
    u, uh = average(sum_u, m), average(against_h(sum_u, sum_ue, rest, r), m)
    k = gamma * r
    P = average(sum_ug, m) - u * g - uh * gh
    A = a - k * uh
    B = -k * gh

    g_pivot, g_rest = split(g, 0.0, rounded)
    u_pivot, u_rest = split(u, 0.0, rounded)
    x_h = -r * (k * P + A * gh + B * uh)
    gx2 = r * A, r * B, x_h, -r * (A * g_rest + B * u_rest + x_h * rest)
    ggy2 = k, A, b - k * u_rest - A * rest * r
    return (m * r * P,), (pivot, r, g_pivot, u_pivot, *gx2, *ggy2)


# Gradient with given statistics: gx = kg


@formula
def map_fixed_backward(values: Reals, coefficients: Reals) -> Reals:
    return (coefficients[0] * values[1],)


@formula
def solve_fixed_backward(
    sums: Reals, given: Reals, settings: Settings, rounded: Rounding
) -> Solution:
    _, _, sum_g, sum_ge = sums
    mean, var, gamma = given
    r = inverse_std(var, settings.eps)
    k = gamma * r
    sum_gh = against_h(sum_g, sum_ge, split(mean, 0.0, rounded)[1], r)
    return (sum_gh, sum_g, -k * sum_g, -0.5 * k * r * sum_gh), (k,)


# Second order with given statistics: gx2 = Arg, ggy2 = ku + Ah + b − ck


@formula
def map_fixed_second_order(values: Reals, coefficients: Reals) -> Reals:
    x, g, u = values
    pivot, r, x_g, y_u, y_h, y_constant = coefficients
    return x_g * g, y_u * u + (y_h * ((x - pivot) * r) + y_constant)


@formula
def solve_fixed_second_order(
    sums: Reals, given: Reals, settings: Settings, rounded: Rounding
) -> Solution:
    _, _, sum_g, sum_ge, _, _, sum_ug = sums
    mean, var, gamma, a, b, c, d = given
    pivot, rest = split(mean, 0.0, rounded)
    r = inverse_std(var, settings.eps)
    k = gamma * r
    sum_gh = against_h(sum_g, sum_ge, rest, r)
    T = sum_ug - c * sum_g
    A = a - 0.5 * d * k * r

    ggamma2 = r * T - 0.5 * d * r * r * sum_gh
    gmean2 = -A * r * sum_g
    gvar2 = -0.5 * r * r * (k * T + (A - d * k * r) * sum_gh)
    return (ggamma2, gmean2, gvar2), (pivot, r, A * r, k, A, b - c * k - A * rest * r)
