"""The work on a group of channels that lies around the loops over its data."""

from typing import Any

from ..maths import where
from .access import addresses, get, load, load_some, moved, put, sample, store, zeros
from .tiles import Tile
from .tiling import PAGE
from .vectors import LANES, broadcast, inline


@inline
def sample_pivots(inputs: Any, tile: Tile, pivots: Any) -> None:
    """Where the mean is still to be found, a channel's first value stands in for it."""
    if tile.values == 0:
        clear(pivots, tile.channels)
    elif tile.inner == 1:
        for channel in range(0, tile.channels, LANES):
            store(pivots, channel, load_some(inputs, tile.start + channel, tile.channels - channel))
    else:
        for channel in range(tile.channels):
            put(pivots, channel, sample(inputs, tile.start + channel * tile.inner))


@inline
def given_pivots(rounded: Any, given: Any, tile: Tile, pivots: Any) -> None:
    for channel in range(0, tile.channels, LANES):
        mean = load_some(given, tile.first + channel, tile.channels - channel)[0]
        store(pivots, channel, (rounded(mean),))


@inline
def improve_pivots(tile: Tile, pivots: Any, sums: Any) -> bool:
    """Move each pivot that lay over 4σ from its mean to that mean, and say whether any did.

    Such a pivot costs digits of the variance. Only float64 data has none to spare.
    """
    improved = False
    for channel in range(tile.channels):
        sum_e, sum_ee = get(sums, channel)
        far = 17.0 * sum_e * sum_e > 16.0 * tile.values * sum_ee
        put(pivots, channel, (get(pivots, channel)[0] + where(far, sum_e / tile.values, 0.0),))
        improved |= far
    return improved


@inline
def clear(table: Any, length: int) -> None:
    for index in range(0, length, LANES):
        store(table, index, zeros(table))


@inline
def can_stream(inputs: Any, outputs: Any) -> bool:
    """Is it safe and fast to write past the cache? Not to an input, whose lines are in it already,
    nor to two outputs that compete for it."""
    fits, places = True, addresses(outputs)
    for place in places:
        fits &= place % 64 == 0
        for source in addresses(inputs):
            fits &= place != source
    return fits and (len(places) == 1 or (places[-1] - places[0]) % PAGE != 0)


@inline
def keep_sums(tile: Tile, pivots: Any, sums: Any, partial: Any) -> None:
    count = broadcast((float(tile.values),))
    for channel in range(0, tile.channels, LANES):
        store(partial, channel, (*count, *load(pivots, channel), *load(sums, channel)))


@inline
def merge_chunks(merge: Any, channels: int, chunks: int, partials: Any, pitch: int) -> None:
    """Merge the chunks' sums pairwise, in a fixed order, into the first chunk's."""
    gap = 1
    while gap < chunks:
        chunk = 0
        while chunk + gap < chunks:
            left, right = moved(partials, chunk * pitch), moved(partials, (chunk + gap) * pitch)
            for channel in range(0, channels, LANES):
                store(left, channel, merge(load(left, channel), load(right, channel)))
            chunk += 2 * gap
        gap *= 2
