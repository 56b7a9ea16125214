"""Loops for planar data, where a vector holds values of one channel.

Both go row by row through a group of channels, so that short rows still make long runs in memory.
A row's last vector is moved back to end with the row. That is far cheaper than a masked store,
and the lanes that it shares with its neighbour are dropped from sums and written twice by maps.
"""

from typing import Any

from .memory import get, load, store, zeros
from .tiling import Tile
from .vectors import LANES, blend, broadcast, inline, plus, widen


@inline
def reduce(terms: Any, inputs: Any, tile: Tile, pivots: Any, sums: Any) -> None:
    """Add each channel's terms to its LANES columns of `sums`."""
    for row in range(tile.rows):
        for channel in range(tile.channels):
            at = tile.start + row * tile.stride + channel * tile.inner
            last = at + tile.width - LANES
            (pivot,) = broadcast(get(pivots, channel))
            even = odd = zeros(sums)  # two chains of additions, as each takes several cycles
            while at + LANES <= last:
                even = plus(even, terms(widen(load(inputs, at)), pivot))
                odd = plus(odd, terms(widen(load(inputs, at + LANES)), pivot))
                at += 2 * LANES
            if at <= last:
                even = plus(even, terms(widen(load(inputs, at)), pivot))
                at += LANES
            if at < last + LANES:
                odd = blend(at - last, odd, plus(odd, terms(widen(load(inputs, last)), pivot)))
            store(sums, channel * LANES, plus(load(sums, channel * LANES), plus(even, odd)))


@inline
def apply(function: Any, inputs: Any, outputs: Any, tile: Tile, coefficients: Any) -> None:
    for row in range(tile.rows):
        for channel in range(tile.channels):
            at = tile.start + row * tile.stride + channel * tile.inner
            last = at + tile.width - LANES
            own = broadcast(get(coefficients, channel))
            ending = function(load(inputs, last), own)  # read first: the output may be the input
            while at < last:
                store(outputs, at, function(load(inputs, at), own))
                at += LANES
            store(outputs, last, ending)
