"""The first launch: each block's sums for each of its channels.

Most cards are slow at float64, so the loop sums in working precision, and keeps its digits thus:

- A thread takes few steps, and adds them pairwise.
- It measures every input from an *origin* of its own: the median of three of its values. So a
  large mean is gone before any product, and one outlier does not become the origin.
- The terms are at most quadratic, so Σterms(v) − n·terms(⟨v⟩) is the same from any origin. That
  identity turns the thread's sums into the ones wanted, in float64, after the loop.
"""

import functools
import math
from typing import Any

import numpy as np

from ..maths import Real, Reals, Reduction, average, formula
from . import merging
from .primitives import gpu
from .signatures import WORD, Source, Variant, pointer
from .tables import member, put_row, read_parameter, round_to_float32, to_float64
from .tiling import Tiling
from .walking import Walk, advance, channel_of, index_at, start, walk_of

_ZERO = np.float32(0.0)  # a literal would be float64, and would spread
_TINY = 2.0**-55  # products of smaller numbers lose digits in float32

# The sums of the deviations from the origin, of their terms, and of their magnitudes.
Totals = tuple[Reals, Reals, Reals]


@formula
def _median(first: Real, second: Real, third: Real) -> Real:
    return max(min(first, second), min(max(first, second), third))


@formula
def _origin(first: Reals, second: Reals, third: Reals) -> Reals:
    return gpu.each(_median, (), first, second, third)


@formula
def _deviation(exists: bool, value: Real, origin: Real) -> Real:
    return value - origin if exists else _ZERO


@formula
def _magnitude(value: Real) -> Real:
    return abs(value)


@formula
def _lane_totals(terms: Any, exists: bool, values: Reals, origin: Reals) -> Totals:
    deviations = gpu.each(_deviation, (exists,), values, origin)
    return deviations, terms(deviations, _ZERO), gpu.each(_magnitude, (), deviations)


@formula
def _pack_totals(terms: Any, origins: Any, index: int, pack: Any) -> tuple[Totals, ...]:
    return gpu.each(_lane_totals, (terms, index >= 0), pack, origins)


@formula
def _widened(values: Reals) -> Reals:
    return gpu.each(to_float64, (), values)


@formula
def _scaled(factor: Real, value: Real) -> Real:
    return factor * value


@formula
def _about_pivot(terms: Any, count: Real, origin: Reals, totals: Totals, pivot: Real) -> Reals:
    """Σterms(values, pivot), in float64."""
    origin = _widened(origin)
    centre = gpu.each(_scaled, (average(1.0, count),), totals[0])
    # x meets its pivot before its mean deviation, which a large origin would swallow.
    means = centre[:1] + gpu.plus(origin, centre)[1:]
    change = gpu.minus(terms(means, pivot - origin[0]), terms(centre, 0.0))
    return gpu.plus(totals[1], gpu.each(_scaled, (count,), change))


@formula
def _is_tiny(magnitudes: Real) -> Real:
    return 1.0 if 0.0 < magnitudes < _TINY else 0.0


@formula
def _left_float32_range(totals: Totals) -> bool:
    is_finite = abs(gpu.total(totals[1])) < math.inf
    return not is_finite or gpu.total(gpu.each(_is_tiny, (), totals[2])) > 0.0


@formula
def _sum_slowly(
    terms: Any, tiling: Tiling, walk: Walk, inputs: Any, lanes: tuple[int, int], pivot: Real
) -> Reals:
    """A slot's sums again, an element at a time in float64, for data beyond about 1e±17."""
    sums = terms(_widened(gpu.load(inputs, (-1,), (0,))[0][0]), 0.0)
    for step in range(walk.steps):
        index = index_at(tiling, walk, step)
        for lane in range(lanes[0], lanes[1]):
            values = gpu.load(inputs, (index + lane,), (0,))[0][0]
            sums = gpu.plus(sums, terms(_widened(values), pivot))
    return sums


@formula
def _keep_partials(
    merge: Any, fields: tuple[int, ...], tiling: Tiling, walk: Walk, slots: int, partials: Any
) -> None:
    thread, threads = gpu.thread_in_block()
    first_column = walk.column - (thread & (tiling.across - 1))
    first_row = (walk.chunk * tiling.columns + first_column) * slots
    for place in range(thread, min(tiling.across, tiling.columns - first_column) * slots, threads):
        sums = merging.collect(merge, fields, tiling.across * slots, place)
        put_row(partials, fields, first_row + place, sums)


@functools.cache
def source(reduction: Reduction, variant: Variant) -> Source:
    terms, merge, finds_mean = reduction.terms, reduction.merge, reduction.finds_mean
    _, element, is_planar, width = variant
    lanes, slots, slot_of_lane = variant.positions()
    fields = tuple(range(2 + reduction.size))
    per_slot = width // len(slots)
    is_narrow = element != "float64"
    rounded = round_to_float32 if is_narrow else to_float64

    def kernel(
        tiling: Tiling, spread: int, channels: int, inputs: Any, partials: Any, mean: Any, kind: int
    ) -> None:
        walk = walk_of(tiling, gpu.block_in_grid()[0], width)
        middle, last = index_at(tiling, walk, walk.steps >> 1), walk.steps - 1
        cursor = start(tiling, walk)
        samples = gpu.load(inputs, (cursor.at, middle, index_at(tiling, walk, last)), slots)
        origins = gpu.each(_origin, (), samples[0], samples[1], samples[2])
        lane_origins = gpu.each(member, (origins, 0), slot_of_lane)

        totals = excess = _pack_totals(terms, origins, -1, origins)
        while cursor.left > 0:
            indexes, cursor = advance(cursor)
            packs = gpu.load(inputs, indexes, lanes)
            by_lane = gpu.total(gpu.each(_pack_totals, (terms, lane_origins), indexes, packs))
            if is_planar:
                # All lanes feed one sum, which would grow long enough to round: Kahan's method.
                addend = gpu.minus((gpu.total(by_lane),), excess)
                before, totals = totals, gpu.plus(totals, addend)
                excess = gpu.minus(gpu.minus(totals, before), addend)
            else:
                totals = gpu.plus(totals, by_lane)

        count = np.float64(walk.steps * per_slot)
        for slot in range(len(slots)):
            origin, wide = origins[slot], gpu.each(_widened, (), totals[slot])
            wide = gpu.minus(wide, gpu.each(_widened, (), excess[slot]))
            if finds_mean:
                pivot = np.float64(origin[0])
            else:
                channel = channel_of(walk.column * len(slots) + slot, spread, channels)
                pivot = rounded(read_parameter(kind, channel, mean, 0))
            sums = _about_pivot(terms, count, origin, wide, pivot)
            if is_narrow:  # noqa: SIM102 (Numba prunes a constant only when it stands alone)
                if _left_float32_range(wide):
                    sums = _sum_slowly(terms, tiling, walk, inputs, (slot, slot + per_slot), pivot)
            merging.share(merge, fields, tiling.across, len(slots), slot, (count, pivot, *sums))
        gpu.barrier()
        _keep_partials(merge, fields, tiling, walk, len(slots), partials)

    arguments = variant.arguments(pointer("float64"), pointer("float64"), WORD)
    return Source(f"reduce_{terms.__name__}_{variant}", kernel, arguments)
