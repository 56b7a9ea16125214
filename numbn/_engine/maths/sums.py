"""What an element adds to its channel's sums, and how the sums of two blocks of values merge.

e is x − pivot, g is gy and u is ggx. A block of m values has its own pivot while the mean is still
to be found. After that, all blocks share one, and their sums just add.
"""

from typing import NamedTuple

from .reals import DOUBLE, Precision, Real, where

Named = dict[str, Real]

_TRACE = 2.3e-308  # the least that a deviation adds to Σe², so that only a constant channel has 0


def moment_terms(x: Real, pivot: Real, working: Precision) -> Named:
    e = x - pivot
    return {"sum_e": e, "sum_ee": e * e + _trace(e) if working == DOUBLE else e * e}


def gradient_terms(x: Real, gy: Real, pivot: Real) -> Named:
    return {"sum_g": gy, "sum_ge": gy * (x - pivot)}


def second_order_terms(x: Real, gy: Real, ggx: Real, pivot: Real) -> Named:
    with_u = {"sum_u": ggx, "sum_ue": ggx * (x - pivot), "sum_ug": ggx * gy}
    return gradient_terms(x, gy, pivot) | with_u


def _trace(deviation: Real) -> Real:
    return abs(deviation).clip(max=_TRACE)


def average(total: Real, m: Real) -> Real:
    """total / m, and 0 for an empty batch. The addend is too small to change any other m."""
    return total / (m + 1e-300)


class MomentSums(NamedTuple):
    m: Real
    pivot: Real
    sum_e: Real
    sum_ee: Real

    @classmethod
    def of(cls, m: Real, mean: Real, remainder: Real, var: Real) -> "MomentSums":
        """The inverse of `statistics`."""
        return cls(m, mean, m * remainder, m * (var + remainder * remainder))

    def about(self, pivot: Real) -> "MomentSums":
        step = self.pivot - pivot
        sum_e = self.sum_e + self.m * step
        sum_ee = self.sum_ee + (step * (self.sum_e + sum_e) + self.m * _trace(step))
        return MomentSums(self.m, pivot, sum_e, sum_ee)

    def merge(self, other: "MomentSums") -> "MomentSums":
        """The two meet at their joint mean, where nothing cancels."""
        m, start = self.m + other.m, where(self.m > 0.0, self.pivot, other.pivot)
        pivot = start + average(self.about(start).sum_e + other.about(start).sum_e, m)
        left, right = self.about(pivot), other.about(pivot)
        return MomentSums(m, pivot, left.sum_e + right.sum_e, left.sum_ee + right.sum_ee)


def statistics(m: Real, pivot: Real, sum_e: Real, sum_ee: Real) -> Named:
    """The mean, the remainder that float64 could not hold of it, and the variance."""
    offset = average(sum_e, m)
    mean = pivot + offset
    var = average(sum_ee - sum_e * offset, m)
    return {"mean": mean, "remainder": (pivot - mean) + offset, "var": var}
