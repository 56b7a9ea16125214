"""Loops for interleaved data, where a vector holds one value of each of several columns.

A column is a channel, or one place in a channel that is too short to fill vectors. Narrow rows are
read several at a time, as one. Every column has its own pivot, sums and coefficients. They do not
all fit in registers, so each vector of them is fetched once for the rows that are taken together.
"""

from typing import NamedTuple

from .chunks import SWEEPS
from .records import Gathering, Mapping, Pointer, Reducing, Table
from .steps import ENOUGH, GO_ON, Place, enter, run
from .streams import (
    can_store,
    deepest,
    finish,
    load,
    load_some,
    moved,
    store,
    store_some,
    until_aligned,
    valid,
)
from .tables import fetch, get, keep, put, zeros
from .vectors import LANES, accumulate, blend, broadcast, only, plus, widen


def reduce(record: Pointer[Reducing], place: Pointer[Place]) -> int:
    """Sum each column's terms."""
    prepare, terms, streams, gauges, settings, sums, spread, sweeps, _ = enter(record, place)
    channels = place[0].channels
    for column in range(0, channels * spread, LANES):
        keep(sums, column, zeros(sums))
    for number in range(SWEEPS):
        row, _, rows, depth, down, _, width = sweeps[number]
        for turn in range(rows):
            top, column, left = moved(streams, row + turn, 0), 0, channels * width
            while left >= LANES:
                own, total = fetch(gauges, column), fetch(sums, column)
                for taken in range(deepest(streams)):
                    here = moved(top, taken * down, 0)
                    found = run(terms, widen(run(prepare, load(here, column), own, settings)))
                    total = accumulate(total, found, valid(here, column))
                    if taken + 1 == depth:
                        break
                keep(sums, column, total)
                column, left = column + LANES, left - LANES
            if left:
                here, own, total = top, fetch(gauges, column), fetch(sums, column)
                for _ in range(depth):
                    values = run(prepare, load_some(here, column, left), own, settings)
                    total = accumulate(total, run(terms, widen(values)), valid(here, column))
                    here = moved(here, down, 0)
                keep(sums, column, blend(left, total, fetch(sums, column)))
    return GO_ON


def gather(record: Pointer[Gathering], place: Pointer[Place]) -> int:
    """Add up each channel's columns."""
    sums, pivots, census, totals, partials, inner, repeats = enter(record, place)
    channels = place[0].channels
    if inner * repeats == 1:
        totals = sums
    else:
        for channel in range(0, channels, LANES):
            keep(totals, channel, zeros(totals))
        column = 0
        for _ in range(repeats):
            for channel in range(channels):
                total = get(totals, channel)
                for _ in range(inner):
                    total, column = plus(total, get(sums, column)), column + 1
                put(totals, channel, total)
    count = broadcast((float(census[0].values),))
    for channel in range(0, channels, LANES):
        keep(partials, channel, (*count, *fetch(pivots, channel), *fetch(totals, channel)))
    return GO_ON


class Spreading(NamedTuple):
    channels: Table
    columns: Table
    inner: int
    repeats: int


def spread(record: Pointer[Spreading], place: Pointer[Place]) -> int:
    """Put each channel's entry in all of its columns."""
    step, column = enter(record, place), 0
    for _ in range(step.repeats):
        for channel in range(place[0].channels):
            entry = get(step.channels, channel)
            for _ in range(step.inner):
                put(step.columns, column, entry)
                column += 1
    return GO_ON


def apply(record: Pointer[Mapping], place: Pointer[Place]) -> int:
    """The columns fix where each vector starts, so uncached rows must all start aligned."""
    function, streams, coefficients, settings, sweeps, _ = enter(record, place)
    is_ragged = until_aligned(streams, 0) or until_aligned(moved(streams, 1, 0), 0)
    if is_ragged or not can_store(streams):
        return GO_ON
    channels = place[0].channels
    for number in range(SWEEPS):
        row, _, rows, depth, down, _, width = sweeps[number]
        for turn in range(rows):
            top, column, left = moved(streams, row + turn, 0), 0, channels * width
            while left >= LANES:
                own = fetch(coefficients, column)
                for taken in range(deepest(streams)):
                    here = moved(top, taken * down, 0)
                    found = run(function, load(here, column), own, settings)
                    store(here, column, only(found, valid(here, column)))
                    if taken + 1 == depth:
                        break
                column, left = column + LANES, left - LANES
            if left:
                here, own = top, fetch(coefficients, column)
                for _ in range(depth):
                    found = run(function, load_some(here, column, left), own, settings)
                    store_some(here, column, only(found, valid(here, column)), left)
                    here = moved(here, down, 0)
    finish(streams)
    return ENOUGH
