"""The steps on a group of channels that come before and after the loops over its data."""

from typing import Any

from .compiling import njit
from .formulas import absent_values
from .memory import load, load_channels, store_channels
from .tables import fetch, keep
from .tiles import Tile
from .vectors import LANES


@njit
def find_centres(
    formula: Any, inputs: Any, given: Any, settings: Any, tile: Tile, first: Any, centres: Any
) -> None:
    """Work out what the sums need of each channel, where its statistics are known."""
    for at in range(0, tile.channels, LANES):
        count = min(tile.channels - at, LANES)
        known = load_channels(given, absent_values(formula), tile.first + at, count, tile.skip)
        keep(centres, at, formula((), known, settings))


@njit
def sample_pivots(
    formula: None, inputs: Any, given: Any, settings: Any, tile: Tile, first: Any, pivots: Any
) -> None:
    """Where the mean is still to be found, a channel's `first` valid value stands in for it."""
    row, position = first
    columns = tile.channels * tile.inner - position
    # The other lanes of a channel's vector are overwritten by the channels that follow.
    for at in range(0, tile.channels, LANES if tile.inner == 1 else 1):
        column, count = (tile.first + at) * tile.inner + position, columns - at * tile.inner
        keep(pivots, at, load(inputs, row, column, min(count, LANES)))


@njit
def merge(formula: Any, channels: int, sums: Any, others: Any) -> None:
    """Take another chunk's sums into those of one chunk."""
    for at in range(0, channels, LANES):
        keep(sums, at, formula(fetch(sums, at), fetch(others, at)))


@njit
def solve(
    formula: Any, given: Any, written: Any, settings: Any, tile: Tile, sums: Any, coefficients: Any
) -> None:
    """From the sums, write the per-channel results, and leave the coefficients for the map."""
    for at in range(0, tile.channels, LANES):
        channel, count = tile.first + at, min(tile.channels - at, LANES)
        known = load_channels(given, absent_values(formula), channel, count, tile.skip)
        found = formula(fetch(sums, at), known, settings)
        keep(coefficients, at, store_channels(written, tile.skip + channel, count, found))
