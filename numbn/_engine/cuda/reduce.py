"""The first launch: each block's sums for each of its channels.

A consumer card is 64 times slower in float64 than in float32. So a block adds in the working
precision, and only one thread for each of its places uses float64. The digits are kept thus:

- A thread takes few steps, and the threads' sums are added pairwise.
- Every value is measured from an *origin* that the block shares: the mean, over its threads, of the
  median of three of their values. So a large mean is gone before any product, and outliers do not
  move the origin.
- The terms are at most quadratic, so Σterms(v) − n·terms(⟨v⟩) is the same from any origin. That
  identity turns the block's sums into the ones wanted, in float64.
- A block whose products leave float32's range adds its values again in float64.

Shared memory holds three tables: each place's centres, its origin, and the rows that are merged.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..maths import Real, Reals, Routine, Stage
from . import intrinsics as gpu
from . import masking, merging, tickets
from .intrinsics import device_function
from .masking import Mask
from .signatures import (
    COUNTERS,
    Pointer,
    Pointers,
    Source,
    Variant,
    pointer,
    working,
    zeros,
)
from .tables import (
    Given,
    given_type,
    member,
    put_row,
    rows_of_slots,
    solve_places,
    to_float32,
    to_float64,
)
from .tiling import WARP, Layout, Tiling
from .walking import (
    Cursor,
    Pace,
    Walk,
    advance,
    advance_twice,
    first_column,
    specialized,
    start,
    walk_of,
)

_ZERO, _ONE = np.float32(0.0), np.float32(1.0)  # a literal would be float64, and would spread
_INFINITY = np.float32(math.inf)
_ROUNDER = np.float32(2.0**17)  # beside so many spreads, the last place is 1/64 to 1/128 of one
_TINY = np.float32(2.0**-55)  # products of smaller numbers lose digits in float32
_HUGE = np.float32(2.0**118)  # the sum of a block's larger numbers might overflow

# The count, and the sums of the deviations from the origin, of their terms and of their magnitudes.
Totals = tuple[Reals, Reals, Reals, Reals]


class Reader(NamedTuple):
    """How a thread gets the values that the terms take."""

    prepare: Routine
    inputs: Pointers
    settings: Reals


@device_function
def _prepared(reader: Reader, inputs: Reals, centres: Reals) -> Reals:
    return gpu.run(reader.prepare, inputs, centres, reader.settings)[:-1]  # without the pivot


@device_function
def _value_at(reader: Reader, centres: Reals, index: int) -> Reals:
    return _prepared(reader, gpu.load(reader.inputs, (index,), (0,))[0][0], centres)


# The origin


@device_function
def _median(exists: bool, first: Real, second: Real, third: Real) -> Real:
    return max(min(first, second), min(max(first, second), third)) if exists else _ZERO


@device_function
def _distance(exists: bool, first: Real, second: Real) -> Real:
    return abs(first - second) if exists else _ZERO


@device_function
def _sample(reader: Reader, zero: Real, centres: Reals, indexes: tuple[int, int, int]) -> Reals:
    """A weight, which is 0 if the slot has no values, then the medians, and then the spreads."""
    exists = indexes[0] >= 0
    first, second, third = gpu.each(_value_at, (reader, centres), indexes)
    weight = _ONE if exists else zero
    medians = gpu.each(_median, (exists,), first, second, third)
    return weight, *(medians + gpu.each(_distance, (exists,), first, third))


@device_function
def _coarse(mean: Real, spread: Real) -> Real:
    """The mean, rounded to about a hundredth of the spread. Subtracting a number with finer bits
    would round all values the same way, and in a long sum those errors would add up."""
    rounder = spread * _ROUNDER
    rounded = (mean + rounder) - rounder
    if abs(rounded) < _INFINITY:
        return rounded
    return mean if abs(mean) < _INFINITY else _ZERO


@device_function
def _as_it_is(mean: Real, spread: Real) -> Real:
    return mean


# The sums


@device_function
def _deviation(counts: bool, value: Real, origin: Real) -> Real:
    return value - origin if counts else _ZERO


@device_function
def _magnitude(value: Real) -> Real:
    return abs(value)


@device_function
def _totals_of(terms: Routine, zero: Real, counts: bool, values: Reals, origin: Reals) -> Totals:
    deviations = gpu.each(_deviation, (counts,), values, origin)
    found, magnitudes = gpu.run(terms, (*deviations, zero)), gpu.each(_magnitude, (), deviations)
    return (_ONE if counts else zero,), deviations, found, magnitudes


@device_function
def _pack_totals(
    reader: Reader,
    terms: Routine,
    zero: Real,
    centres: tuple[Reals, ...],
    origins: tuple[Reals, ...],
    valid: tuple[bool, ...],
    pack: tuple[Reals, ...],
) -> tuple[Totals, ...]:
    values = gpu.each(_prepared, (reader,), pack, centres)
    return gpu.each(_totals_of, (terms, zero), valid, values, origins)


@device_function
def _with_count(count: Real, totals: Totals) -> Totals:
    """Where the count is known, the loop needs no registers for it."""
    return (count,), totals[1], totals[2], totals[3]


@device_function
def _row(totals: Totals) -> Reals:
    """What the block adds up."""
    return totals[0] + totals[1] + totals[2]


@device_function
def _is_tiny(magnitudes: Real) -> Real:
    return _ONE if _ZERO < magnitudes < _TINY else _ZERO


@device_function
def _left_float32_range(is_planar: bool, totals: Totals) -> Real:
    """More than 0 if it has. Where the block has other channels, an infinity or a NaN among the
    values does not count: float64 would not mend it, and would change those channels' last bits."""
    if not (is_planar or gpu.total(gpu.each(_magnitude, (), totals[1])) < _INFINITY):
        return _ZERO
    fits = gpu.total(gpu.each(_magnitude, (), totals[1] + totals[2])) < _HUGE
    return gpu.total(gpu.each(_is_tiny, (), totals[3])) if fits else _ONE


@device_function
def _widened(values: Reals) -> Reals:
    return gpu.each(to_float64, (), values)


@device_function
def _sum_slowly(
    reader: Reader,
    terms: Routine,
    centres: Reals,
    origin: Reals,
    tiling: Tiling,
    walk: Walk,
    mask: Mask,
    lanes: range,
) -> Reals:
    """A slot's row, an element at a time in float64. The loops of this rare path use `while`,
    since the compiler would unroll a `for`, and the registers of that would slow every call."""
    row = _row(_totals_of(terms, 0.0, False, origin, origin))
    pace, cursor = start(tiling, walk)
    while cursor.step < pace.steps:
        step = cursor.step
        index, cursor = advance(pace, cursor)
        for lane in lanes:
            if masking.counts(mask, step, lane):
                values = _widened(_value_at(reader, centres, index + lane))
                row = gpu.plus(row, _row(_totals_of(terms, 0.0, True, values, origin)))
    return row


@device_function
def _scaled(factor: Real, value: Real) -> Real:
    return factor * value


@device_function
def _about_pivot(
    terms: Routine, count: Real, deviations: Reals, sums: Reals, origin: Reals, pivot: Real
) -> Reals:
    """The count and Σterms(values, pivot), from the sums about the origin."""
    offsets = gpu.each(_scaled, (1.0 / max(count, 1.0),), deviations)
    # x meets its pivot before its mean deviation, which a large origin would swallow.
    means = offsets[:1] + gpu.plus(origin, offsets)[1:]
    change = gpu.minus(gpu.run(terms, (*means, pivot - origin[0])), gpu.run(terms, (*offsets, 0.0)))
    return count, *gpu.plus(sums, gpu.each(_scaled, (count,), change))


@device_function
def _with_own_pivot(count: Real, pivot: Real, sums: Reals) -> Reals:
    return count, pivot, *sums


class Block(NamedTuple):
    """What every part of the kernel needs."""

    tiling: Tiling
    walk: Walk
    mask: Mask
    reader: Reader
    places: int
    warps: int
    first_place: int  # of this thread's slots
    at_origins: int  # the byte at which that table begins
    at_rows: int


def shared_bytes(prepare: Stage, terms: Routine, layout: Layout) -> int:
    values = len(prepare.routine.gives) - 1
    merged = layout.threads // WARP * (1 + values + max(len(terms.gives), values))
    return 8 * layout.places * (len(prepare.own) + values + merged)


@functools.cache
def source(centring: Stage | None, prepare: Stage, terms: Routine, variant: Variant) -> Source:
    """Without a `centring` the mean is still to be found, and a block's origin is its pivot."""
    _, element, is_planar, width, is_masked = variant
    lanes, slots, slot_of_lane = variant.positions()
    per_slot, precision = width // len(slots), working(element)
    preparing, of_centres = prepare.routine, centring.routine if centring else None
    finds_mean, is_narrow = centring is None, precision == "float32"
    positions = tuple(range(len(centring.own) if centring else 0))
    narrow, origin_of = (to_float32, _coarse) if is_narrow else (to_float64, _as_it_is)
    samples_of, valid_in = masking.ways(is_masked)
    fetches_ahead = variant.inputs == 1  # so that a thread has four loads in flight
    is_light = is_narrow and not is_masked and variant.inputs <= 2 and len(prepare.own) == 1

    values = len(preparing.gives) - 1
    first_term, row_length = 1 + values, 1 + values + len(terms.gives)
    average, add = merging.averaging(1 + 2 * values), merging.adding(row_length)
    no_centres, no_values = zeros(precision, len(prepare.own)), zeros(precision, values)
    no_row, no_wide_row, zero = zeros(precision, row_length), (0.0,) * row_length, no_values[0]
    fields = tuple(range(1 + finds_mean + len(terms.gives)))

    @device_function
    def centres_of(first_place: int, slot: int) -> Reals:
        if finds_mean:
            return no_centres
        return gpu.get_shared(0, first_place + slot, no_centres)

    @device_function
    def find_origins(block: Block, centres: tuple[Reals, ...]) -> tuple[Reals, ...]:
        tiling, walk, mask, reader, places, warps, _, at_origins, at_rows = block
        indexes = gpu.each(samples_of, (mask, tiling, walk, per_slot), slots)
        samples = gpu.each(_sample, (reader, zero), centres, indexes)
        gpu.each(merging.share, (average, at_rows, tiling.across, len(slots)), slots, samples)
        gpu.barrier()
        place = gpu.thread_in_block()[0]
        if place < places:
            means = merging.collect(average, at_rows, warps, places, samples[0])
            origin = gpu.each(origin_of, (), means[1:first_term], means[first_term:])
            gpu.put_shared(at_origins, place, origin)
        gpu.barrier()
        return rows_of_slots(at_origins, tiling, slots, no_values)

    @device_function
    def fetch(block: Block, pace: Pace, cursor: Cursor) -> tuple[Any, Cursor]:
        """Which lanes of the next two packs count, and the packs."""
        step = cursor.step
        indexes, cursor = advance_twice(pace, cursor)
        packs = gpu.load(block.reader.inputs, indexes, lanes)
        return (gpu.each(valid_in, (block.mask, step), (0, 1), indexes), packs), cursor

    @device_function
    def add_fetched(common: Any, totals: tuple[Totals, ...], fetched: Any) -> tuple[Totals, ...]:
        by_lane = gpu.total(gpu.each(_pack_totals, common, fetched[0], fetched[1]))
        if is_planar:
            return gpu.plus(totals, (gpu.total(by_lane),))
        return gpu.plus(totals, by_lane)

    @device_function
    def sum_quickly(
        block: Block, centres: tuple[Reals, ...], origins: tuple[Reals, ...]
    ) -> tuple[Totals, ...]:
        """Forward and backward add x in the same order, so they round alike, and the rounding of
        the mean cancels in the gradient."""
        lane_centres = gpu.each(member, (centres, 0), slot_of_lane)
        lane_origins = gpu.each(member, (origins, 0), slot_of_lane)
        common = block.reader, terms, zero, lane_centres, lane_origins
        totals = gpu.each(_totals_of, (terms, zero, False), origins, origins)
        pace, cursor = start(block.tiling, block.walk)
        while cursor.step < pace.steps:
            fetched, cursor = fetch(block, pace, cursor)
            if fetches_ahead:
                ahead, cursor = fetch(block, pace, cursor)
                totals, fetched = add_fetched(common, totals, fetched), ahead
            totals = add_fetched(common, totals, fetched)
        if is_masked:
            return totals
        return gpu.each(_with_count, (narrow(pace.steps * per_slot),), totals)

    @device_function
    def share_slow_sums(block: Block) -> None:
        tiling, walk, mask, reader, places, _, first_place, at_origins, at_rows = block
        slot = 0
        while slot * tiling.across < places:
            centres, span = centres_of(first_place, slot), range(slot, slot + per_slot)
            origin = _widened(gpu.get_shared(at_origins, first_place + slot, no_values))
            row = _sum_slowly(reader, terms, centres, origin, tiling, walk, mask, span)
            merging.share(add, at_rows, tiling.across, len(slots), slot, row)
            slot += 1

    @device_function
    def keep_partials(block: Block, is_wide: bool, partials: Pointer) -> None:
        tiling, walk, _, _, places, warps, _, at_origins, at_rows = block
        place, column = gpu.thread_in_block()[0], first_column(tiling, walk)
        if place < min(tiling.across, tiling.columns - column) * len(slots):
            if is_wide:
                row = merging.collect(add, at_rows, warps, places, no_wide_row)
            else:
                row = _widened(merging.collect(add, at_rows, warps, places, no_row))
            count, deviations, sums = row[0], row[1:first_term], row[first_term:]
            origin = _widened(gpu.get_shared(at_origins, place, no_values))
            if finds_mean:
                partial = _with_own_pivot(count, origin[0], sums)
            else:
                pivot = np.float64(centres_of(place, 0)[0])
                partial = _about_pivot(terms, count, deviations, sums, origin, pivot)
            position = (walk.chunk * tiling.columns + column) * len(slots) + place
            put_row(partials, fields, position, partial)

    def reduce(
        tiling: Tiling,
        spread: int,
        channels: int,
        inputs: Pointers,
        flags: Pointer,
        settings: Reals,
        given: Given,
        counters: Pointer,
        partials: Pointer,
    ) -> None:
        tickets.reset(counters)
        tiling, (thread, threads) = specialized(tiling, is_planar), gpu.thread_in_block()
        walk = walk_of(tiling, gpu.block_in_grid()[0], width)
        mask = masking.mask_of(flags, is_masked, is_planar, tiling, walk, spread, channels, lanes)
        reader = Reader(preparing, inputs, settings)
        places, warps = tiling.across * len(slots), gpu.divide(threads, WARP)[0]
        first_place = (thread & (tiling.across - 1)) * len(slots)
        at_origins = 8 * places * len(no_centres)
        at_rows = at_origins + 8 * places * values
        block = Block(tiling, walk, mask, reader, places, warps, first_place, at_origins, at_rows)

        if not finds_mean:
            solve_places(
                of_centres,
                narrow,
                given,
                positions,
                tiling,
                walk,
                len(slots),
                spread,
                channels,
            )
        centres = gpu.each(centres_of, (first_place,), slots)
        totals = sum_quickly(block, centres, find_origins(block, centres))
        is_wide = False
        if is_narrow:
            out_of_range = gpu.total(gpu.each(_left_float32_range, (is_planar,), totals))
            is_wide = gpu.any_in_block(out_of_range > _ZERO)
        if is_wide:
            share_slow_sums(block)
        else:
            rows = gpu.each(_row, (), totals)
            gpu.each(merging.share, (add, at_rows, tiling.across, len(slots)), slots, rows)
        gpu.barrier()
        keep_partials(block, is_wide, partials)

    others = given_type(centring), COUNTERS, pointer("float64")
    names = [each.name for each in (of_centres, preparing, terms) if each]
    name = "_".join(["reduce", *names, str(variant)])
    return Source(name, reduce, variant.arguments(len(prepare.settings), *others), is_light)
