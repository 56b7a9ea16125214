"""Loops for interleaved data, where a vector holds one value of each of several columns.

A column is a channel, or one place in a channel that is too short to fill vectors. Every column
has its own pivot, sums and coefficients, and they do not fit in registers. So the loops take a few
rows at a time, and fetch them once for those rows.
"""

from typing import Any

from .memory import load, load_some, store, store_some
from .tiling import Tile
from .vectors import LANES, blend, inline, plus, widen

DEPTH = 4  # more rows than this, a power of two apart, evict each other from the L1 cache


@inline
def _rows_from(tile: Tile, row: int) -> tuple[int, int]:
    """How many rows to take next, and their width."""
    if row < tile.rows:
        return min(DEPTH, tile.rows - row), tile.width
    return 1, tile.rest


@inline
def reduce(terms: Any, inputs: Any, tile: Tile, pivots: Any, sums: Any) -> None:
    """Add each column's terms to `sums`."""
    row = 0
    while row <= tile.rows:
        depth, width = _rows_from(tile, row)
        for column in range(0, width, LANES):
            at, left = tile.start + row * tile.stride + column, width - column
            (pivot,) = load(pivots, column)
            before = total = load(sums, column)
            for _ in range(depth):
                total = plus(total, terms(widen(load_some(inputs, at, left)), pivot))
                at += tile.stride
            store(sums, column, total if left >= LANES else blend(left, total, before))
        row += depth


@inline
def apply(function: Any, inputs: Any, outputs: Any, tile: Tile, coefficients: Any) -> None:
    row = 0
    while row <= tile.rows:
        depth, width = _rows_from(tile, row)
        for column in range(0, width, LANES):
            at, left = tile.start + row * tile.stride + column, width - column
            own = load(coefficients, column)
            for _ in range(depth):
                store_some(outputs, at, left, function(load_some(inputs, at, left), own))
                at += tile.stride
        row += depth
