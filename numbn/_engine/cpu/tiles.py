"""Finding a tile in memory, and running a loop over its rows."""

from typing import Any, NamedTuple

from .tiling import LINE, LONG, Tiling
from .vectors import LANES, inline, pasted


class Tile(NamedTuple):
    first: int  # channel
    channels: int
    values: int  # of each channel
    start: int  # the index of its first element
    rows: int
    stride: int  # from row to row
    inner: int  # from channel to channel
    width: int  # planar: of one channel's piece of a row. Interleaved: of the row
    rest: int  # the width of a last, short row


class Rows(NamedTuple):
    """Rows of a tile that a loop takes together."""

    start: int
    gap: int  # from one to the next
    width: int
    channels: int
    inner: int


@pasted
def _share(total: int, part: int, parts: int) -> tuple[int, int]:
    """Where one of several even shares starts and stops."""
    return total * part // parts, total * (part + 1) // parts


@pasted
def channels_of(tiling: Tiling, group: int) -> tuple[int, int]:
    """A group's first channel, and how many it has."""
    first = group * tiling.group_size
    return first, min(tiling.group_size, tiling.channels - first)


@pasted
def _staggered(count: int) -> int:
    """The odd number at or below `count`. Streams a power of two apart compete for cache sets."""
    return count - 1 | 1


@inline
def tile_at(tiling: Tiling, planar: bool, group: int, chunk: int) -> Tile:
    first, channels = channels_of(tiling, group)
    top, bottom = _share(tiling.outer, chunk // tiling.pieces, tiling.bands)
    if not planar:  # whole repeats, so that each band starts aligned
        top -= top % tiling.repeats
        bottom -= bottom % tiling.repeats if bottom < tiling.outer else 0
    left, right = _share(tiling.inner, chunk % tiling.pieces, tiling.pieces)
    rows, width, inner = bottom - top, right - left, tiling.inner
    values, stride, rest = rows * width, tiling.channels * inner, 0
    start = top * stride + first * inner + left
    if not planar:
        row, repeats = channels * inner, tiling.repeats
        rows, rest = rows // repeats, rows % repeats * row
        width, stride = row * repeats, stride * repeats
    elif rows == 1 and width >= LONG:  # four rows, and a rest that fills at least one vector
        stride = _staggered((width - LANES) // (4 * LINE)) * LINE
        rows, width, rest = 4, stride, width - 4 * stride
    return Tile(first, channels, values, start, rows, stride, inner, width, rest)


@pasted
def sweep(loop: Any, tile: Tile, depth: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    """Run a loop over a tile's rows, taking one from each of `len(depth)` far-apart stretches.

    The prefetcher follows each stretch as a stream of its own, and several streams get up to twice
    one's bandwidth from memory. Adjacent rows taken together would confuse it.
    """
    stretch = tile.rows // len(depth)
    if stretch > 16:
        stretch = _staggered(stretch)
    gap = stretch * tile.stride
    for row in range(stretch):
        start = tile.start + row * tile.stride
        loop(Rows(start, gap, tile.width, tile.channels, tile.inner), depth, *arguments)
    row_by_row(loop, tile, stretch * len(depth), arguments)


@pasted
def row_by_row(loop: Any, tile: Tile, first: int, arguments: tuple[Any, ...]) -> None:
    for row in range(first, tile.rows + (tile.rest > 0)):
        start, width = tile.start + row * tile.stride, tile.width if row < tile.rows else tile.rest
        loop(Rows(start, 0, width, tile.channels, tile.inner), (0,), *arguments)
