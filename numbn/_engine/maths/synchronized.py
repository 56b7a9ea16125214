"""The training operations cut in two, so that processes can merge their sums in between."""

import functools
from dataclasses import replace

from . import formulas
from .operations import Operation
from .routines import sum_names


@functools.cache
def first_half(whole: Operation) -> Operation:
    """It only reduces. Its results are the sums of a gradient, and Σgh and Σuh with them."""
    assert whole.reduction
    results = *sum_names(whole.reduction), "sum_gh", *["sum_uh"] * ("ggx" in whole.inputs)
    stats = *whole.stats, *results
    return replace(whole, outputs=(), in_place=None, results=results, stats=stats)


@functools.cache
def second_half(whole: Operation) -> Operation:
    """It only maps, and is given the merged sums."""
    assert whole.reduction
    half = replace(whole, reduction=None).extended(given=sum_names(whole.reduction))
    if "ggx" not in whole.inputs:
        return half
    return half.extended(given=("skew_g", "skew_gh"), solve=[formulas.skew])
