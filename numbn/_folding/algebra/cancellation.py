"""Refusing a fold after which a layer would have to subtract a large mean itself.

A norm subtracts the mean first, which is nearly exact, and the next layer then sees small numbers.
Folded, that layer multiplies the raw inputs, and its bias takes the mean out afterwards. Its
rounding errors are then relative to the mean, so they grow by about |mean| / deviation.
"""

from typing import Any

import numpy as np

from ..._common import finfo
from .channels import per_input
from .errors import FoldError
from .floats import Array
from .layout import Layout
from .scale_shift import ScaleShift

_DEVIATIONS = 6  # how far from its mean an input is expected to lie, at most


def check_cancellation(taps: Array, norm: ScaleShift, layout: Layout, flatten: str | None) -> None:
    """Check a `norm` that feeds a layer. `taps` is the weight, viewed by `Layout._by_group`."""
    if norm._has_statistics:
        reach = (np.abs(norm._mean) + _DEVIATIONS * norm._deviation).max()
        if reach > float(finfo(taps.dtype).max):
            raise FoldError(f"its inputs reach {reach:.3g}, which {taps.dtype.name} cannot hold")
    raw, normalized = _sizes(norm)
    if (raw <= _most_growth(taps.dtype) * normalized).all():
        return  # no mixture of these channels can be worse than the worst one

    # Each output's error is the root sum of squares of its terms' errors.
    def error(size: Array) -> Array:
        axes, squares = range(taps.ndim), per_input(size**2, taps, layout, flatten)[:, 0]
        return np.sqrt(np.einsum(taps, axes, taps, axes, squares, [0, 2], [0, 1], dtype=np.float64))

    with np.errstate(all="ignore"):
        _check_growth(error(raw), error(normalized), taps.dtype)


def check_cancellation_alone(norm: ScaleShift, dtype: np.dtype[Any]) -> None:
    """Check a `norm` that will be computed as a product and then a sum, in `dtype`."""
    _check_growth(*_sizes(norm), dtype)


def _sizes(norm: ScaleShift) -> tuple[Array, Array]:
    """Return the root mean squares of scale·x, and of scale·x + shift, in each channel."""
    if not norm._has_statistics:  # take it to standardize its input, as a norm does
        return np.hypot(norm.shift, 1), np.ones(norm.shift.shape)
    with np.errstate(all="ignore"):
        mean, deviation = norm.scale * norm._mean, norm.scale * norm._deviation
        return np.hypot(mean, deviation), np.hypot(mean + norm.shift, deviation)


def _most_growth(dtype: np.dtype[Any]) -> float:
    """Return the factor by which errors may grow. It costs the type a third of its digits."""
    return float(2 ** ((finfo(dtype).nmant + 1) / 3))


def _check_growth(after: Array, before: Array, dtype: np.dtype[Any]) -> None:
    limit = _most_growth(dtype)
    if np.any(too_large := after > limit * before):
        with np.errstate(all="ignore"):
            growth = np.where(too_large, after / before, 0).max()
        raise FoldError(
            f"its mean is large beside its deviation, so rounding errors would grow {growth:.3g} "
            f"times, and the limit for {dtype.name} is {limit:.3g}"
        )
