"""Loops for planar data, where a vector holds values of one channel.

Both take a group of channels along a few rows, so that short rows still make long runs in memory.
Masked loads and stores can be slow, so only the ends of such a run have them.
"""

from .chunks import SWEEPS
from .records import Gathering, Mapping, Pointer, Reducing
from .steps import ENOUGH, GO_ON, Place, enter, run
from .streams import (
    can_store,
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
from .tables import fetch, get, keep, put, zeros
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
        last = max(width - LANES, 0)
        for turn in range(rows):
            top = moved(streams, row + turn, position)
            for channel in range(channels):
                own, start, at = broadcast(get(gauges, channel)), channel * inner, 0
                total, other = fetch(sums, channel * LANES), zeros(sums)  # two hide the latency
                while at + LANES <= width:
                    here = top
                    for _ in range(depth):
                        found = run(
                            terms, widen(run(prepare, load(here, start + at), own, settings))
                        )
                        total, other = other, accumulate(total, found, valid(here, at))
                        here = moved(here, down, along)
                    at += LANES
                here = top
                for _ in range(depth if at < width else 0):
                    values = run(prepare, load_some(here, start + last, width), own, settings)
                    new = between(valid_around(here, last, width), at - last, width - last)
                    total = accumulate(total, run(terms, widen(values)), new)
                    here = moved(here, down, along)
                keep(sums, channel * LANES, plus(total, other))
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
                while at < width:
                    head = until_aligned(top, start + at)
                    while at + LANES <= width and not head:
                        here = top
                        for _ in range(depth):
                            found = run(function, load(here, start + at), own, settings)
                            store(here, start + at, only(found, valid(here, at)))
                            here = moved(here, down, along)
                        at += LANES
                    if at == width:
                        break
                    shares = channel < joined and not head
                    count = LANES if shares else min(head or LANES, width - at)
                    both = blend(width - at, own, broadcast(get(coefficients, channel + shares)))
                    here = top
                    for _ in range(depth):
                        found = run(function, load_some(here, start + at, count), both, settings)
                        store_some(
                            here, start + at, only(found, valid_around(here, at, width)), count
                        )
                        here = moved(here, down, along)
                    at += count
                at -= width
    finish(streams)
    return ENOUGH
