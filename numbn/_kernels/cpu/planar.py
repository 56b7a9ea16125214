"""Loops for planar data, where a vector holds values of one channel.

Both take a group of channels along a few rows, so that short rows still make long runs in memory.
A channel's last vector is moved back to end where the channel does. That is far cheaper than a
masked store: sums drop the lanes that it shares with its neighbour, and maps write them twice.
"""

from typing import Any

from .access import get, load, load_some, prefetch, store, store_some, stream_line, zeros
from .tiling import AHEAD, LINE, Rows, Tile
from .vectors import LANES, blend, broadcast, inline, plus, widen


@inline
def reduce(rows: Rows, depth: Any, terms: Any, inputs: Any, pivots: Any, sums: Any) -> None:
    """Add each channel's terms to its LANES columns of `sums`."""
    for channel in range(rows.channels):
        at = rows.start + channel * rows.inner
        last = at + rows.width - LANES
        (pivot,) = broadcast(get(pivots, channel))
        total, other = load(sums, channel * LANES), zeros(sums)
        while at <= last:
            for row in depth:
                total = plus(total, terms(widen(load(inputs, at + row * rows.gap)), pivot))
                if len(total) <= 2:  # too few sums to hide an addition's latency, so keep two sets
                    total, other = other, total
            at += LANES
        if at < last + LANES:
            ending = other
            for row in depth:
                ending = plus(ending, terms(widen(load(inputs, last + row * rows.gap)), pivot))
            other = blend(at - last, other, ending)
        store(sums, channel * LANES, plus(total, other))


@inline
def apply(rows: Rows, depth: Any, function: Any, inputs: Any, outputs: Any, table: Any) -> None:
    ragged = rows.width % LANES
    whole = rows.width - (LANES + ragged if ragged else 0)
    for channel in range(rows.channels):
        at = rows.start + channel * rows.inner
        stop = at + whole
        own = broadcast(get(table, channel))
        while at < stop:
            for row in depth:
                here = at + row * rows.gap
                store(outputs, here, function(load(inputs, here), own))
            at += LANES
        if ragged:
            for row in depth:
                here = at + row * rows.gap
                last = load(inputs, here + ragged)  # read first: the output may be the input
                store(outputs, here, function(load(inputs, here), own))
                store(outputs, here + ragged, function(last, own))


@inline
def has_lines(tile: Tile) -> bool:
    return tile.inner >= LINE


@inline
def stream(rows: Rows, depth: Any, function: Any, inputs: Any, outputs: Any, table: Any) -> None:
    """`apply` for one row, by whole lines. One that two channels share is blended from both."""
    at = rows.start
    for channel in range(rows.channels):
        start = rows.start + channel * rows.inner
        at, stop = max(at, start), start + rows.width
        own = broadcast(get(table, channel))
        joins_next = rows.width == rows.inner and channel + 1 < rows.channels
        while at < stop:
            while at % LINE == 0 and at + LINE <= stop:
                prefetch(inputs, at + AHEAD)
                first, second = load(inputs, at), load(inputs, at + LANES)
                stream_line(outputs, at, function(first, own), function(second, own))
                at += LINE
            if at % LINE == 0 and at < stop and joins_next:
                prefetch(inputs, at + AHEAD)
                first, second = load(inputs, at), load(inputs, at + LANES)
                other, mine = broadcast(get(table, channel + 1)), stop - at
                low = blend(mine, function(first, own), function(first, other))
                high = blend(mine - LANES, function(second, own), function(second, other))
                stream_line(outputs, at, low, high)
                at += LINE
            elif at < stop:
                count = min(LANES - at % LANES, stop - at)
                store_some(outputs, at, count, function(load_some(inputs, at, count), own))
                at += count
