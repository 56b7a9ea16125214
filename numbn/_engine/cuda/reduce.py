"""The first launch: each block's sums for each of its channels.

Most cards are slow at float64, so the loop sums in working precision, and keeps its digits thus:

- A thread takes few steps, and adds them pairwise.
- It measures every value from an *origin* of its own: the median of three of its values. So a
  large mean is gone before any product, and one outlier does not become the origin.
- The terms are at most quadratic, so Σterms(v) − n·terms(⟨v⟩) is the same from any origin. That
  identity turns the thread's sums into the ones wanted, in float64, after the loop.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ..maths import Real, Reals, Routine, Stage
from . import masking, merging
from .masking import Mask
from .primitives import device_function, gpu
from .signatures import WORD, Pointer, Pointers, Source, Variant, pointer, several
from .tables import member, put_row, read_parameter, to_float32, to_float64
from .tiling import Tiling
from .walking import Walk, advance, channel_of, index_at, start, walk_of

_ZERO, _ONE = np.float32(0.0), np.float32(1.0)  # a literal would be float64, and would spread
_TINY = 2.0**-55  # products of smaller numbers lose digits in float32

# The sums of the deviations from the origin, of their terms, and of their magnitudes; the count.
Totals = tuple[Reals, Reals, Reals, Reals]


class Reader(NamedTuple):
    """How a thread gets the values that the terms take."""

    prepare: Routine
    inputs: Pointers
    settings: Reals


@device_function
def _prepared(reader: Reader, inputs: Reals, gauges: Reals) -> Reals:
    return gpu.run(reader.prepare, inputs, gauges, reader.settings)[:-1]  # without the pivot


@device_function
def _value_at(reader: Reader, gauges: Reals, index: int) -> Reals:
    return _prepared(reader, gpu.load(reader.inputs, (index,), (0,))[0][0], gauges)


@device_function
def _median(first: Real, second: Real, third: Real) -> Real:
    return max(min(first, second), min(max(first, second), third))


@device_function
def _origin(reader: Reader, gauges: Reals, samples: tuple[int, int, int]) -> Reals:
    first, second, third = gpu.each(_value_at, (reader, gauges), samples)
    return gpu.each(_median, (), first, second, third)


@device_function
def _deviation(counts: bool, value: Real, origin: Real) -> Real:
    return value - origin if counts else _ZERO


@device_function
def _magnitude(value: Real) -> Real:
    return abs(value)


@device_function
def _lane_totals(
    reader: Reader, terms: Routine, counts: bool, inputs: Reals, gauges: Reals, origin: Reals
) -> Totals:
    deviations = gpu.each(_deviation, (counts,), _prepared(reader, inputs, gauges), origin)
    found, magnitudes = gpu.run(terms, (*deviations, _ZERO)), gpu.each(_magnitude, (), deviations)
    return deviations, found, magnitudes, (_ONE if counts else _ZERO,)


@device_function
def _pack_totals(
    reader: Reader,
    terms: Routine,
    gauges: tuple[Reals, ...],
    origins: tuple[Reals, ...],
    valid: tuple[bool, ...],
    pack: tuple[Reals, ...],
) -> tuple[Totals, ...]:
    return gpu.each(_lane_totals, (reader, terms), valid, pack, gauges, origins)


@device_function
def _widened(values: Reals) -> Reals:
    return gpu.each(to_float64, (), values)


@device_function
def _scaled(factor: Real, value: Real) -> Real:
    return factor * value


@device_function
def _about_pivot(terms: Routine, count: Real, origin: Reals, totals: Totals, pivot: Real) -> Reals:
    """Σterms(values, pivot), in float64."""
    origin = _widened(origin)
    centre = gpu.each(_scaled, (1.0 / max(count, 1.0),), totals[0])
    # x meets its pivot before its mean deviation, which a large origin would swallow.
    means = centre[:1] + gpu.plus(origin, centre)[1:]
    change = gpu.minus(gpu.run(terms, (*means, pivot - origin[0])), gpu.run(terms, (*centre, 0.0)))
    return gpu.plus(totals[1], gpu.each(_scaled, (count,), change))


@device_function
def _is_tiny(magnitudes: Real) -> Real:
    return 1.0 if 0.0 < magnitudes < _TINY else 0.0


@device_function
def _left_float32_range(totals: Totals) -> bool:
    is_finite = abs(gpu.total(totals[1])) < math.inf
    return not is_finite or gpu.total(gpu.each(_is_tiny, (), totals[2])) > 0.0


@device_function
def _sum_slowly(
    reader: Reader,
    terms: Routine,
    gauges: Reals,
    tiling: Tiling,
    walk: Walk,
    mask: Mask,
    lanes: tuple[int, int],
    pivot: Real,
) -> Reals:
    """A slot's sums again, an element at a time in float64, for data beyond about 1e±17."""
    sums = gpu.run(terms, (*gpu.each(_deviation, (False, 0.0), _value_at(reader, gauges, -1)), 0.0))
    for step in range(walk.steps):
        index = index_at(tiling, walk, step)
        for lane in range(lanes[0], lanes[1]):
            if masking.counts(mask, step, lane):
                values = _widened(_value_at(reader, gauges, index + lane))
                sums = gpu.plus(sums, gpu.run(terms, (*values, pivot)))
    return sums


@device_function
def _keep_partials(
    merge: Routine, fields: tuple[int, ...], tiling: Tiling, walk: Walk, slots: int, table: Pointer
) -> None:
    thread, threads = gpu.thread_in_block()
    first_column = walk.column - (thread & (tiling.across - 1))
    first_row = (walk.chunk * tiling.columns + first_column) * slots
    for place in range(thread, min(tiling.across, tiling.columns - first_column) * slots, threads):
        sums = merging.collect(merge, fields, tiling.across * slots, place)
        put_row(table, fields, first_row + place, sums)


class Given(NamedTuple):
    """What the gauges of a channel are found from."""

    arrays: Pointers
    positions: tuple[int, ...]
    kinds: int
    settings: Reals


@device_function
def _gauges(gauge: Routine, narrow: Real, given: Given, channel: int) -> Reals:
    values = gpu.each(read_parameter, (given.kinds, channel), given.arrays, given.positions)
    return gpu.each(narrow, (), gpu.run(gauge, (), values, given.settings))


@device_function
def _no_gauges(gauge: None, narrow: Real, given: Given, channel: int) -> Reals:
    """The pivot is still to be found."""
    return (narrow(0.0),)


@functools.cache
def source(
    gauge: Stage | None, prepare: Stage, terms: Routine, merge: Routine, variant: Variant
) -> Source:
    _, element, is_planar, width, is_masked = variant
    lanes, slots, slot_of_lane = variant.positions()
    fields, per_slot = tuple(range(len(merge.gives))), width // len(slots)
    positions = tuple(range(len(gauge.own) if gauge else 0))
    finds_mean, own_pivot = gauge is None, () if gauge else (0,)
    gauging, gauges_of = (gauge.routine, _gauges) if gauge else (None, _no_gauges)
    preparing, is_narrow = prepare.routine, element != "float64"
    narrow = to_float32 if is_narrow else to_float64
    samples_of, valid_in = masking.ways(is_masked)

    @device_function
    def share_slot(
        reader: Reader,
        tiling: Tiling,
        walk: Walk,
        mask: Mask,
        slot: int,
        gauges: Reals,
        origin: Reals,
        totals: Totals,
        excess: Totals,
    ) -> None:
        wide = gpu.minus(gpu.each(_widened, (), totals), gpu.each(_widened, (), excess))
        count = wide[3][0] if is_masked else np.float64(walk.steps * per_slot)
        pivot = np.float64(origin[0] if finds_mean else gauges[0])
        sums = _about_pivot(terms, count, origin, wide, pivot)
        if is_narrow:  # noqa: SIM102 (Numba prunes a constant only when it stands alone)
            if _left_float32_range(wide):
                span = slot, slot + per_slot
                sums = _sum_slowly(reader, terms, gauges, tiling, walk, mask, span, pivot)
        found = count, *gpu.each(member, ((pivot,), 0), own_pivot), *sums
        merging.share(merge, fields, tiling.across, len(slots), slot, found)

    def reduce(
        tiling: Tiling,
        spread: int,
        channels: int,
        inputs: Pointers,
        flags: Pointer,
        settings: Reals,
        partials: Pointer,
        arrays: Pointers,
        kinds: int,
        gauge_settings: Reals,
    ) -> None:
        walk = walk_of(tiling, gpu.block_in_grid()[0], width)
        mask = masking.mask_of(flags, is_masked, is_planar, tiling, walk, spread, channels, lanes)
        reader = Reader(preparing, inputs, settings)
        own = gpu.each(channel_of, (walk.column * len(slots), spread, channels), slots)
        given = Given(arrays, positions, kinds, gauge_settings)
        gauges = gpu.each(gauges_of, (gauging, narrow, given), own)
        samples = gpu.each(samples_of, (mask, tiling, walk, per_slot), slots)
        origins = gpu.each(_origin, (reader,), gauges, samples)
        lane_gauges = gpu.each(member, (gauges, 0), slot_of_lane)
        common = reader, terms, lane_gauges, gpu.each(member, (origins, 0), slot_of_lane)

        nothing = gpu.load(inputs, (-1,), slots)[0]
        none = gpu.each(masking.never, (), slots)
        totals = excess = _pack_totals(reader, terms, gauges, origins, none, nothing)
        cursor = start(tiling, walk)
        while cursor.left > 0:
            step = walk.steps - cursor.left
            indexes, cursor = advance(cursor)
            packs = gpu.load(inputs, indexes, lanes)
            valid = gpu.each(valid_in, (mask, step), (0, 1, 2, 3), indexes)
            by_lane = gpu.total(gpu.each(_pack_totals, common, valid, packs))
            if is_planar:
                # All lanes feed one sum, which would grow long enough to round: Kahan's method.
                addend = gpu.minus((gpu.total(by_lane),), excess)
                before, totals = totals, gpu.plus(totals, addend)
                excess = gpu.minus(gpu.minus(totals, before), addend)
            else:
                totals = gpu.plus(totals, by_lane)

        # As a loop, this would keep every slot's registers to its end, and spill on older cards.
        gpu.each(share_slot, (reader, tiling, walk, mask), slots, gauges, origins, totals, excess)
        gpu.barrier()
        _keep_partials(merge, fields, tiling, walk, len(slots), partials)

    arguments = variant.arguments(
        len(prepare.settings),
        *(pointer("float64"), several(pointer("float64"), len(positions)), WORD),
        several(pointer("float64").dtype, len(gauge.settings) if gauge else 0),
    )
    names = [each.name for each in (gauging, preparing, terms) if each]
    return Source("_".join(["reduce", *names, str(variant)]), reduce, arguments)
