"""Loops for planar data, where a vector holds values of one channel.

Both take a group of channels along a few rows, so that short rows still make long runs in memory.
Masked loads and stores are slow, so only the ends of such a run have them.
"""

from typing import Any

from .access import get, load, load_some, put, store, store_some, until_aligned, zeros
from .tiles import Rows, Tile
from .tiling import Tiling
from .vectors import LANES, across, blend, broadcast, inline, mute, plus, widen

# How many rows are taken together. Far beyond eight streams, they evict each other from L1.
REDUCE_DEPTHS = 4, 4, 2  # for one, two and three inputs
MAP_DEPTH = 2


@inline
def reduce(rows: Rows, depth: Any, terms: Any, inputs: Any, pivots: Any, sums: Any) -> None:
    """Add each channel's terms to its LANES columns of `sums`.

    A channel's last vector is moved back to end where the channel does, and the lanes that it then
    shares with the one before are muted.
    """
    alternates = len(zeros(sums)) <= 2 and len(depth) > 1  # two sets hide the additions' latency
    shared = -rows.width % LANES
    for channel in range(rows.channels):
        at = rows.start + channel * rows.inner
        last = at + rows.width - LANES
        (pivot,) = broadcast(get(pivots, channel))
        total, other = load(sums, channel * LANES), zeros(sums)
        while at <= last:
            for row in depth:
                total = plus(total, terms(widen(load(inputs, at + row * rows.gap)), pivot))
                if alternates:
                    total, other = other, total
            at += LANES
        if shared:
            for row in depth:
                values = mute(shared, widen(load(inputs, last + row * rows.gap)), pivot)
                total = plus(total, terms(values, pivot))
        store(sums, channel * LANES, plus(total, other) if alternates else total)


@inline
def apply(rows: Rows, depth: Any, function: Any, inputs: Any, outputs: Any, table: Any) -> None:
    """A vector that two channels share is blended from both, so that stores stay aligned."""
    at = rows.start
    for channel in range(rows.channels):
        start = rows.start + channel * rows.inner
        at, stop = max(at, start), start + rows.width
        own = broadcast(get(table, channel))
        head = until_aligned(outputs, at)
        if head:  # only uncached outputs, one row at a time
            store_some(outputs, at, head, function(load_some(inputs, at, head), own))
            at += head
        while at + LANES <= stop:
            for row in depth:
                here = at + row * rows.gap
                store(outputs, here, function(load(inputs, here), own))
            at += LANES
        if at < stop and rows.width == rows.inner and channel + 1 < rows.channels:
            next_one = broadcast(get(table, channel + 1))
            for row in depth:
                values = load(inputs, at + row * rows.gap)
                both = blend(stop - at, function(values, own), function(values, next_one))
                store(outputs, at + row * rows.gap, both)
            at += LANES
        elif at < stop:
            for row in depth:
                here, left = at + row * rows.gap, stop - at
                store_some(outputs, here, left, function(load_some(inputs, here, left), own))


@inline
def can_align(tile: Tile) -> bool:
    return True


@inline
def to_columns(tiling: Tiling, channels: int, table: Any, columns: Any) -> Any:
    """These loops broadcast a channel's entry as they need it."""
    return table


@inline
def to_channels(tiling: Tiling, channels: int, columns: Any, table: Any) -> Any:
    """A table with the sum of each channel's lanes."""
    for channel in range(channels):
        put(table, channel, across(load(columns, channel * LANES)))
    return table
