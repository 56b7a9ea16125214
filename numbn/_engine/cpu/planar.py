"""Loops for planar data, where a vector holds values of one channel.

Both take a group of channels along a few rows, so that short rows still make long runs in memory.
Masked loads and stores can be slow, so only the ends of such a run have them.
"""

from .chunks import SWEEPS
from .records import Gathering, Mapping, Pointer, Reducing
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
    valid_around,
)
from .tables import fetch, get, keep, negative_zeros, put, zeros
from .vectors import LANES, accumulate, across, between, blend, broadcast, only, plus, widen


def reduce(record: Pointer[Reducing], place: Pointer[Place]) -> int:
    """Sum each channel's terms into its LANES columns.

    A channel's last vector is moved back to end where the channel does, and the lanes that it then
    shares with the one before are left out.
    """
    prepare, terms, streams, gauges, settings, sums, _, sweeps, inner = enter(record, place)
    channels = place[0].channels
    for channel in range(channels):
        keep(sums, channel * LANES, zeros(sums))
    for number in range(SWEEPS):
        row, position, rows, depth, down, along, width = sweeps[number]
        last, whole = max(width - LANES, 0), width - width % LANES
        for turn in range(rows):
            top = moved(streams, row + turn, position)
            for channel in range(channels):
                own, start, at = broadcast(get(gauges, channel)), channel * inner, 0
                total = fetch(sums, channel * LANES)
                while at < whole:
                    part = negative_zeros(sums)  # summed apart, to hide the additions' latency
                    if len(total) > 2:  # but two sets of so many would spill from the registers
                        part, total = total, part
                    for taken in range(deepest(streams)):
                        here = moved(top, taken * down, taken * along)
                        values = run(prepare, load(here, start + at), own, settings)
                        part = accumulate(part, run(terms, widen(values)), valid(here, at))
                        if taken + 1 == depth:
                            break
                    total, at = plus(total, part), at + LANES
                if whole < width:
                    part = negative_zeros(sums)
                    for taken in range(depth):
                        here = moved(top, taken * down, taken * along)
                        values = run(prepare, load_some(here, start + last, width), own, settings)
                        lanes = valid_around(here, last, width)
                        part = accumulate(part, run(terms, widen(values)), lanes)
                    total = accumulate(total, part, between(whole - last, width - last))
                keep(sums, channel * LANES, total)
    return GO_ON


def gather(record: Pointer[Gathering], place: Pointer[Place]) -> int:
    """Add up each channel's lanes."""
    step = enter(record, place)
    count = float(step.census[0].values)
    for channel in range(place[0].channels):
        totals = across(fetch(step.sums, channel * LANES))
        put(step.partials, channel, (count, *get(step.pivots, channel), *totals))
    return GO_ON


def apply(record: Pointer[Mapping], place: Pointer[Place]) -> int:
    """A vector that two channels share has coefficients from both, so that stores stay aligned."""
    function, streams, coefficients, settings, sweeps, inner = enter(record, place)
    if not can_store(streams):
        return GO_ON
    channels = place[0].channels
    for number in range(SWEEPS):
        row, position, rows, depth, down, along, width = sweeps[number]
        joined = channels - 1 if width == inner and width >= LANES else 0
        for turn in range(rows):
            top, at = moved(streams, row + turn, position), 0
            for channel in range(channels):
                own, start = broadcast(get(coefficients, channel)), channel * inner
                head = until_aligned(top, start + at)
                if head:  # only uncached outputs, one row at a time
                    head = min(head, width - at)
                    found = run(function, load_some(top, start + at, head), own, settings)
                    store_some(top, start + at, only(found, valid_around(top, at, width)), head)
                    at += head
                while at + LANES <= width:
                    for taken in range(deepest(streams)):
                        here = moved(top, taken * down, taken * along)
                        found = run(function, load(here, start + at), own, settings)
                        store(here, start + at, only(found, valid(here, at)))
                        if taken + 1 == depth:
                            break
                    at += LANES
                if at < width:
                    shares = channel < joined
                    count = LANES if shares else width - at
                    both = blend(width - at, own, broadcast(get(coefficients, channel + shares)))
                    for taken in range(deepest(streams)):
                        here = moved(top, taken * down, taken * along)
                        found = run(function, load_some(here, start + at, count), both, settings)
                        kept = only(found, valid_around(here, at, width))
                        store_some(here, start + at, kept, count)
                        if taken + 1 == depth:
                            break
                    at += count
                at -= width
    finish(streams)
    return ENOUGH
