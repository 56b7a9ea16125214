"""The exponential and the normal distribution, from arithmetic alone and without a branch.

                    float32   float64
exp, relative       2e-7      4e-16     down to where the result is 2e-35 or 1e-304, and then 0
erf, absolute       4e-7      3e-15     and half of that for Φ

Each polynomial interpolates its function at Chebyshev's points, which is within a digit of the best
that its degree can do.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from .reals import Real, is_single, ldexp, where

_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_LN2_LOW = -2.1219444005469058e-4
_KNEE = 4.0  # where the map from a distance to the tail's variable bends


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of a polynomial near `function` on an interval, from the highest power."""
    fitted = chebyshev.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return fitted.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def _polynomial(value: Real, coefficients: list[float]) -> Real:
    return functools.reduce(lambda total, each: total * value + each, coefficients)


def _exp_beyond_linear(f: float) -> float:
    """(eᶠ − 1 − f) / f², by its series."""
    return math.fsum(f**n / math.factorial(n + 2) for n in range(20))


def exp_of_negative(t: Real) -> Real:
    """eᵗ = 2ⁿ·eᶠ, for t ≤ 0."""
    floor, degree, digits = (-80.0, 4, 23) if is_single(t) else (-700.0, 9, 52)
    rounder = 1.5 * 2.0**digits  # beside it, the last place is 1
    n = (t * math.log2(math.e) + rounder) - rounder
    f = (t - n * _LN2_HIGH) - n * _LN2_LOW
    near_one = _polynomial(f, [*_fit(_exp_beyond_linear, -0.35, 0.35, degree), 1.0, 1.0])
    return where(t < floor, 0.0, ldexp(near_one, n))


def _tail_over_bell(v: float) -> float:
    distance = _KNEE * (1 - v) / (1 + v)
    return math.erfc(distance / math.sqrt(2)) / 2 * math.exp(distance**2 / 2)


def normal(z: Real) -> tuple[Real, Real]:
    """The standard normal's distribution Φ(z) = (1 + erf(z/√2)) / 2, and its density.

    The tail is the bell curve times a function that is smooth in v = (4 − |z|) / (4 + |z|). Beyond
    the reach of the fit, the bell curve is below the last place.
    """
    reach, degree = (5.0, 7) if is_single(z) else (8.5, 18)
    bell = exp_of_negative(-0.5 * z * z)
    v = 2 * _KNEE / (_KNEE + abs(z)) - 1.0
    tail = bell * _polynomial(v, _fit(_tail_over_bell, 2 * _KNEE / (_KNEE + reach) - 1, 1, degree))
    return where(z < 0.0, tail, 1.0 - tail), bell * (1 / math.sqrt(2 * math.pi))
