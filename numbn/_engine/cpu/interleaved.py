"""Loops for interleaved data, where a vector holds one value of each of several columns.

A column is a channel, or one place in a channel that is too short to fill vectors. Every column
has its own pivot, sums and coefficients. They do not all fit in registers, so each vector of them
is fetched once for the few rows that are taken together.
"""

from typing import Any

from .access import get, load, load_some, put, store, store_some
from .steps import clear
from .tiles import Rows, Tile
from .tiling import Tiling
from .vectors import LANES, blend, inline, plus, widen

# How many rows are taken together: more than of planar data, to share those fetches.
REDUCE_DEPTHS = 4, 4, 3  # for one, two and three inputs
MAP_DEPTH = 3


@inline
def reduce(rows: Rows, depth: Any, terms: Any, inputs: Any, pivots: Any, sums: Any) -> None:
    """Add each column's terms to `sums`."""
    column, left = 0, rows.width
    while left >= LANES:
        (pivot,), total = load(pivots, column), load(sums, column)
        for row in depth:
            values = load(inputs, rows.start + row * rows.gap + column)
            total = plus(total, terms(widen(values), pivot))
        store(sums, column, total)
        column, left = column + LANES, left - LANES
    if left:
        (pivot,), total = load(pivots, column), load(sums, column)
        for row in depth:
            values = load_some(inputs, rows.start + row * rows.gap + column, left)
            total = plus(total, terms(widen(values), pivot))
        store(sums, column, blend(left, total, load(sums, column)))


@inline
def apply(rows: Rows, depth: Any, function: Any, inputs: Any, outputs: Any, table: Any) -> None:
    column, left = 0, rows.width
    while left >= LANES:
        own = load(table, column)
        for row in depth:
            at = rows.start + row * rows.gap + column
            store(outputs, at, function(load(inputs, at), own))
        column, left = column + LANES, left - LANES
    if left:
        own = load(table, column)
        for row in depth:
            at = rows.start + row * rows.gap + column
            store_some(outputs, at, left, function(load_some(inputs, at, left), own))


@inline
def can_align(tile: Tile) -> bool:
    """Can `apply` store aligned vectors? The columns fix where each one starts."""
    return (tile.start | tile.stride) % LANES == 0


@inline
def to_columns(tiling: Tiling, channels: int, table: Any, columns: Any) -> Any:
    """A table with each channel's entry in all of its columns."""
    if tiling.repeats * tiling.spread == 1:
        return table
    column = 0
    for _ in range(tiling.repeats):
        for channel in range(channels):
            entry = get(table, channel)
            for _ in range(tiling.spread):
                put(columns, column, entry)
                column += 1
    return columns


@inline
def to_channels(tiling: Tiling, channels: int, columns: Any, table: Any) -> Any:
    """A table with the sum of each channel's columns."""
    if tiling.repeats * tiling.spread == 1:
        return columns
    clear(table, channels)
    column = 0
    for _ in range(tiling.repeats):
        for channel in range(channels):
            total = get(table, channel)
            for _ in range(tiling.spread):
                total = plus(total, get(columns, column))
                column += 1
            put(table, channel, total)
    return table
