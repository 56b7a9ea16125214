"""What formulas compute with.

A formula is plain Python. A back end runs it once on `symbols`, which write its arithmetic down
as machine code, and `routines` tries it on NumPy scalars. So a `Real` may be a whole vector
of numbers, and a formula chooses with `where`, never with `if`.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

Real = Any
Condition = Any  # what comparing two Reals gives


@functools.singledispatch
def where(condition: Condition, chosen: Real, otherwise: Real) -> Real:
    return chosen if condition else otherwise


@functools.singledispatch
def sqrt(value: Real) -> Real:
    return np.sqrt(value)


@functools.singledispatch
def multiply_add(first: Real, second: Real, addend: Real) -> Real:
    """`first * second + addend`, rounded the same way in every kernel of a device.

    Written with operators, it may round once or twice, as the code around it suggests.
    """
    return first * second + addend


@functools.singledispatch
def ldexp(value: Real, exponent: Real) -> Real:
    """value·2^exponent, for a whole exponent at which that is a normal number."""
    return value * np.exp2(exponent)


@functools.singledispatch
def is_single(value: Real) -> bool:
    """Is it a float32? That is known when compiling, so this is for `if`."""
    return isinstance(value, np.float32)


@functools.singledispatch
def through_single(value: Real) -> Real:
    """The float32 that is nearest to a float64, as a float64."""
    return np.float64(np.float32(value))


class Precision(NamedTuple):
    """What the loops over the data compute in. Everything per channel is float64."""

    name: str
    least: float  # the range of var + eps in which they keep their digits
    most: float

    def round(self, value: Real) -> Real:
        return value if self == DOUBLE else through_single(value)


SINGLE, DOUBLE = Precision("float32", 1e-72, 1e72), Precision("float64", 1e-290, 1e300)


def precision_for(element: str) -> Precision:
    return DOUBLE if element == "float64" else SINGLE
