"""Loops for interleaved data, where a vector holds one value of each of several columns.

A column is a channel, or one position in a channel that is too short to fill vectors. Narrow rows
are read several at a time, as one. Every column has its own sums and coefficients. They do not all
fit in registers, so each vector of them is fetched once for the rows that are taken together.
"""

from typing import Any

from .compiling import njit
from .memory import fence, keep_flags, load, store, stream, until_aligned, valid
from .tables import fetch, get, keep, put, zeros
from .tiles import MAP_DEPTH, Tile, reduce_depth, spacing
from .vectors import LANES, blend, broadcast, only, plus


@njit
def reduce(
    terms: Any,
    inputs: Any,
    mask: Any,
    settings: Any,
    tile: Tile,
    centres: Any,
    sums: Any,
    columns: Any,
) -> None:
    """Add each channel's terms over a tile to its sums."""
    column_centres, totals, flags = columns
    start, depth = tile.first * tile.inner, reduce_depth(inputs)
    _spread(centres, column_centres, tile)
    for at in range(0, tile.channels * tile.inner * tile.repeats, LANES):
        keep(totals, at, zeros(totals))

    for top, bottom, repeats in _long_rows(tile):
        width = tile.channels * tile.inner * repeats
        down = spacing((bottom - top) // repeats, depth) * repeats
        for first_row in range(top, top + down, repeats):
            if mask.size:
                _spread_mask(mask, flags, first_row, bottom, down, repeats, tile)
            at = 0
            while at + LANES <= width:
                own, total, row = fetch(column_centres, at), fetch(totals, at), first_row
                for turn in range(depth):
                    found = terms(load(inputs, row, start + at, LANES), own, settings)
                    total = plus(total, only(found, valid(flags, turn, at, LANES)))
                    row += down
                    if row >= bottom:
                        break
                keep(totals, at, total)
                at += LANES

            if at < width:
                own, total, row, turn = fetch(column_centres, at), fetch(totals, at), first_row, 0
                while row < bottom:
                    found = terms(load(inputs, row, start + at, width - at), own, settings)
                    total = plus(total, only(found, valid(flags, turn, at, LANES)))
                    row, turn = row + down, turn + 1
                keep(totals, at, blend(width - at, total, fetch(totals, at)))
    _gather(totals, sums, tile)


@njit
def apply(
    formula: Any,
    inputs: Any,
    outputs: Any,
    mask: Any,
    settings: Any,
    tile: Tile,
    coefficients: Any,
    columns: Any,
    streams: bool,
) -> None:
    """Map a tile of the inputs to the outputs."""
    column_coefficients, _, flags = columns
    start = tile.first * tile.inner
    _spread(coefficients, column_coefficients, tile)
    # The columns fix where each vector starts, so only rows that all start aligned can stream.
    for row in (tile.top, tile.top + tile.repeats):
        streams = streams and not until_aligned(outputs, row, start)

    for top, bottom, repeats in _long_rows(tile):
        width = tile.channels * tile.inner * repeats
        down = bottom - top if streams else spacing((bottom - top) // repeats, MAP_DEPTH) * repeats
        for first_row in range(top, top + down, repeats):
            if mask.size:
                _spread_mask(mask, flags, first_row, bottom, down, repeats, tile)
            at = 0
            while at + LANES <= width:
                own, row = fetch(column_coefficients, at), first_row
                for turn in range(MAP_DEPTH):
                    found = formula(load(inputs, row, start + at, LANES), own, settings)
                    found = only(found, valid(flags, turn, at, LANES))
                    if streams:
                        stream(inputs, outputs, row, start + at, found)
                        break
                    store(outputs, row, start + at, LANES, found)
                    row += down
                    if row >= bottom:
                        break
                at += LANES

            if at < width:
                own, row, turn = fetch(column_coefficients, at), first_row, 0
                while row < bottom:
                    found = formula(load(inputs, row, start + at, width - at), own, settings)
                    found = only(found, valid(flags, turn, at, LANES))
                    store(outputs, row, start + at, width - at, found)
                    row, turn = row + down, turn + 1
    if streams:
        fence()


@njit
def _long_rows(tile: Tile) -> Any:
    """The rows that are read `repeats` at a time, and those left over, which are read as one."""
    left_over = (tile.bottom - tile.top) % tile.repeats
    end = tile.bottom - left_over
    return (tile.top, end, tile.repeats), (end, tile.bottom, max(left_over, 1))


@njit
def _spread(table: Any, columns: Any, tile: Tile) -> None:
    """Put each channel's entry in all of its columns. What passes their end is overwritten."""
    channels, inner = tile.channels, tile.inner
    for start in range(0, tile.repeats * channels * inner, channels * inner):
        if inner == 1:
            for channel in range(0, channels, LANES):
                keep(columns, start + channel, fetch(table, channel))
        else:
            for channel in range(channels):
                for at in range(0, inner, LANES):
                    keep(columns, start + channel * inner + at, broadcast(get(table, channel)))


@njit
def _gather(columns: Any, sums: Any, tile: Tile) -> None:
    """Add up each channel's columns."""
    channels, inner = tile.channels, tile.inner
    for start in range(0, tile.repeats * channels * inner, channels * inner):
        if inner == 1:
            for at in range(0, channels, LANES):
                keep(sums, at, plus(fetch(sums, at), fetch(columns, start + at)))
        else:
            for channel in range(channels):
                total = get(sums, channel)
                for position in range(inner):
                    total = plus(total, get(columns, start + channel * inner + position))
                put(sums, channel, total)


@njit
def _spread_mask(
    mask: Any, flags: Any, first_row: int, bottom: int, down: int, repeats: int, tile: Tile
) -> None:
    """Give each column of the rows that are taken together its own byte of the mask.

    What passes the end of a channel is overwritten by the next one.
    """
    channels, inner = tile.channels, tile.inner
    for turn, top in enumerate(range(first_row, bottom, down)):
        for repeat in range(repeats):
            row, start = top + repeat, repeat * channels * inner
            if inner == 1:
                flag = mask[row, 0] != 0
                for column in range(start, start + channels, LANES):
                    keep_flags(flags, turn, column, flag)
            else:
                for column in range(start, start + channels * inner, inner):
                    for at in range(0, inner, LANES):
                        keep_flags(flags, turn, column + at, valid(mask, row, at, inner - at))
