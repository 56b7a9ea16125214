"""The mathematics of batch normalization, written once for every device.

A formula takes what it needs by name, and returns what it finds by name. `operations` chains them.
Those that *solve* work on one channel, in float64. Those that *map* work on one element, in the
working precision, and the per-channel values that they name are the map's *coefficients*.

Notation: r = 1/√(var + eps), h = (x − mean)·r, k = γ·r, and g is gy. The cotangents of gx,
ggamma, gbeta, gmean and gvar are u, a, b, c and d. A channel has m values. Nothing divides by γ.

Accuracy rests on one habit. A large mean never meets a product: the loops first subtract a
*pivot*, a number near the mean that their precision holds exactly, and the solve accounts for the
*rest* in float64.
"""

import math

from .reals import Precision, Real, multiply_add, sqrt, where
from .sums import MomentSums, Named, average, statistics


def _split(value: Real, working: Precision) -> tuple[Real, Real]:
    pivot = working.round(value)
    return pivot, value - pivot


def centre(mean: Real, remainder: Real, working: Precision) -> Named:
    pivot, rest = _split(mean, working)
    return {"pivot": pivot, "rest": rest + remainder}


def given_statistics(var: Real, eps: Real, gamma: Real) -> Named:
    r = 1.0 / sqrt(var + eps)
    return {"remainder": 0.0, "r": r, "scale": gamma * r}


def batch_statistics(var: Real, eps: Real, gamma: Real, working: Precision) -> Named:
    """A constant channel gives β even with eps 0. One that is out of range gives NaN."""
    spread = var + eps
    is_in_range = (spread == 0.0) | ((spread >= working.least) & (spread <= working.most))
    r = where(is_in_range, 1.0 / sqrt(spread), math.nan)
    return {"r": r, "scale": where(var == 0.0, 0.0 * gamma, gamma * r)}


def merged_statistics(
    m: Real,
    mean: Real,
    remainder: Real,
    var: Real,
    other_m: Real,
    other_mean: Real,
    other_remainder: Real,
    other_var: Real,
) -> Named:
    other = MomentSums.of(other_m, other_mean, other_remainder, other_var)
    both = statistics(*MomentSums.of(m, mean, remainder, var).merge(other))
    return {f"merged_{name}": value for name, value in both.items()}


# Running statistics


def update_running(
    running_mean: Real,
    running_var: Real,
    mean: Real,
    var: Real,
    m: Real,
    decay: Real,
    ddof: Real,
    largest_running_mean: Real,
    largest_running_var: Real,
) -> Named:
    """A channel keeps both its old values unless both new ones fit their types."""
    new_mean = decay * running_mean + (1.0 - decay) * mean
    new_var = decay * running_var + (1.0 - decay) * (var * m / where(m > ddof, m - ddof, 1.0))
    fits = (m > 0.0) & (abs(new_mean) <= largest_running_mean) & (new_var <= largest_running_var)
    return {
        "running_mean": where(fits, new_mean, running_mean),
        "running_var": where(fits, new_var, running_var),
        "is_counted": fits,
    }


def even_decay(batches: Real) -> Named:
    return {"decay": batches / (batches + 1.0)}


def count_batch(batches: Real, is_counted: Real) -> Named:
    return {"batches": where(is_counted, batches + 1.0, batches)}


# Normalization: y = γh + β


def solve_forward(scale: Real, rest: Real, beta: Real) -> Named:
    return {"shift": multiply_add(scale, -rest, beta)}


def map_forward(x: Real, pivot: Real, scale: Real, shift: Real) -> Named:
    z = multiply_add(x - pivot, scale, shift)  # a gradient through an activation finds it again
    return {"z": z, "y": z}


# Gradient with batch statistics: gx = k(g − ⟨g⟩ − h⟨gh⟩)


def against_h(sum_g: Real, sum_ge: Real, rest: Real, r: Real) -> Named:
    sum_gh = r * (sum_ge - rest * sum_g)
    return {"sum_gh": sum_gh, "ggamma": sum_gh, "gbeta": sum_g}


def solve_backward(
    m: Real, sum_g: Real, sum_gh: Real, rest: Real, r: Real, gamma: Real, working: Precision
) -> Named:
    g_pivot, g_rest = _split(average(sum_g, m), working)
    k = gamma * r
    x_h = -k * average(sum_gh, m)
    return {"g_pivot": g_pivot, "x_g": k, "x_h": x_h, "x_1": -k * g_rest - x_h * rest * r}


def map_backward(
    x: Real, gy: Real, pivot: Real, r: Real, g_pivot: Real, x_g: Real, x_h: Real, x_1: Real
) -> Named:
    return {"gx": x_g * (gy - g_pivot) + (x_h * ((x - pivot) * r) + x_1)}


# Second order with batch statistics:
#   gx2  = r[A(g − ⟨g⟩) + B(u − ⟨u⟩) − h(kP + A⟨gh⟩ + B⟨uh⟩)]
#   ggy2 = k(u − ⟨u⟩) + Ah + b


def u_against_h(sum_u: Real, sum_ue: Real, rest: Real, r: Real) -> Named:
    return {"sum_uh": against_h(sum_u, sum_ue, rest, r)["sum_gh"]}


def solve_second_order(
    m: Real,
    sum_g: Real,
    sum_gh: Real,
    sum_u: Real,
    sum_uh: Real,
    sum_ug: Real,
    rest: Real,
    r: Real,
    gamma: Real,
    gggamma: Real,
    ggbeta: Real,
    working: Precision,
) -> Named:
    g, gh, u, uh, ug = (average(total, m) for total in (sum_g, sum_gh, sum_u, sum_uh, sum_ug))
    k = gamma * r
    P = ug - u * g - uh * gh
    A = gggamma - k * uh
    B = -k * gh

    (g_pivot, g_rest), (u_pivot, u_rest) = _split(g, working), _split(u, working)
    x_h = -r * (k * P + A * gh + B * uh)
    x_1 = -r * (A * g_rest + B * u_rest + x_h * rest)
    of_gx2 = {"x_g": r * A, "x_u": r * B, "x_h": x_h, "x_1": x_1}
    of_ggy2 = {"y_u": k, "y_h": A, "y_1": ggbeta - k * u_rest - A * rest * r}
    results = {"ggamma2": m * r * P, "gbeta2": 0.0}
    return results | {"g_pivot": g_pivot, "u_pivot": u_pivot} | of_gx2 | of_ggy2


def skew(x_h: Real, x_1: Real, rest: Real, r: Real, skew_g: Real, skew_gh: Real) -> Named:
    """Synchronized processes each have a ggamma of their own, and so an `a` of their own. Where
    those differ, gx2 gains r(skew_g + h·skew_gh), with skew_v = a⟨v⟩ − ⟨av⟩."""
    return {"x_h": x_h + r * skew_gh, "x_1": x_1 + r * (skew_g - skew_gh * r * rest)}


def centre_inputs(
    x: Real, gy: Real, ggx: Real, pivot: Real, r: Real, g_pivot: Real, u_pivot: Real
) -> Named:
    return {"h": (x - pivot) * r, "g": gy - g_pivot, "u": ggx - u_pivot}


def map_gx2(h: Real, g: Real, u: Real, x_g: Real, x_u: Real, x_h: Real, x_1: Real) -> Named:
    return {"gx2": x_g * g + (x_u * u + (x_h * h + x_1))}


def map_ggy2(h: Real, u: Real, y_u: Real, y_h: Real, y_1: Real) -> Named:
    return {"ggy2": y_u * u + (y_h * h + y_1)}


# Gradient with given statistics: gx = kg


def solve_fixed_backward(sum_g: Real, sum_gh: Real, scale: Real, r: Real) -> Named:
    return {"gmean": -scale * sum_g, "gvar": -0.5 * scale * r * sum_gh}


def map_fixed_backward(gy: Real, scale: Real) -> Named:
    return {"gx": scale * gy}


# Second order with given statistics: gx2 = Arg, ggy2 = ku + Ah + b − ck


def solve_fixed_second_order(
    sum_g: Real,
    sum_gh: Real,
    sum_ug: Real,
    rest: Real,
    r: Real,
    scale: Real,
    gggamma: Real,
    ggbeta: Real,
    ggmean: Real,
    ggvar: Real,
) -> Named:
    k, a, b, c, d = scale, gggamma, ggbeta, ggmean, ggvar
    T = sum_ug - c * sum_g
    A = a - 0.5 * d * k * r
    return {
        "ggamma2": r * T - 0.5 * d * r * r * sum_gh,
        "gbeta2": 0.0,
        "gmean2": -A * r * sum_g,
        "gvar2": -0.5 * r * r * (k * T + (A - d * k * r) * sum_gh),
        "x_g": A * r,
        "y_u": k,
        "y_h": A,
        "y_1": b - c * k - A * rest * r,
    }


def map_fixed_gx2(x: Real, gy: Real, ggx: Real, pivot: Real, r: Real, x_g: Real) -> Named:
    return {"gx2": x_g * gy, "h": (x - pivot) * r, "u": ggx}
