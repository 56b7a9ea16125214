"""The way through each chunk of a channel's values, worked out once for a shape."""

from typing import NamedTuple

from .tiling import LINE, LONG, Tiling
from .vectors import LANES


class Chunk(NamedTuple):
    """A range of the rows, and a range of the positions in a row."""

    top: int
    bottom: int
    left: int
    right: int


class Census(NamedTuple):
    """How many values of a chunk count, and where the first of them is."""

    values: int
    row: int
    position: int


class Sweep(NamedTuple):
    """A loop goes down some rows, and takes each together with a few that lie far from it.

    The prefetcher follows each of those as a stream of its own, and several streams get up to
    twice one's bandwidth from memory. Adjacent rows taken together would confuse it.
    """

    row: int = 0  # where it starts. Interleaved rows that are read as one count as one
    position: int = 0
    rows: int = 0
    depth: int = 0  # how many it takes together
    down: int = 0  # the rows from one of those to the next
    along: int = 0  # and the positions
    width: int = 0  # the positions that it takes of each


SWEEPS = 3  # for each chunk: the bulk, the rows left over, and a last short one


def _cuts(total: int, parts: int, step: int) -> list[tuple[int, int]]:
    """Even shares, which start at multiples of `step`."""
    starts = [total * part // parts // step * step for part in range(parts)]
    return list(zip(starts, [*starts[1:], total], strict=True))


def chunks_of(tiling: Tiling) -> list[Chunk]:
    bands = _cuts(tiling.outer, tiling.bands, tiling.repeats)
    pieces = _cuts(tiling.inner, tiling.pieces, LINE)
    return [Chunk(*band, *piece) for band in bands for piece in pieces]


def census_of(chunk: Chunk) -> Census:
    """Where there is no mask."""
    return Census((chunk.bottom - chunk.top) * (chunk.right - chunk.left), chunk.top, chunk.left)


def _staggered(count: int) -> int:
    """The odd number at or below `count`. Streams a power of two apart compete for cache sets."""
    return count - (count % 2 == 0)


def sweeps_of(tiling: Tiling, chunk: Chunk, depth: int) -> tuple[Sweep, Sweep, Sweep]:
    top, bottom, left, right = chunk
    rows, short = divmod(bottom - top, tiling.repeats)
    top, width = top // tiling.repeats, (right - left) * tiling.repeats
    if tiling.is_planar and rows == 1 and width >= LONG and depth > 1:
        part = _staggered((width - LANES) // (depth * LINE)) * LINE  # the rest fills a vector
        rest = Sweep(top, left + depth * part, 1, 1, 0, 0, width - depth * part)
        return Sweep(top, left, 1, depth, 0, part, part), Sweep(), rest

    depth = max(min(depth, rows), 1)
    stretch = rows // depth
    stretch = _staggered(stretch) if stretch > 16 else stretch
    done = stretch * depth
    return (
        Sweep(top, left, stretch, depth, stretch, 0, width),
        Sweep(top + done, left, rows - done, 1, 0, 0, width),
        Sweep(top + rows, left, int(short > 0), 1, 0, 0, short * tiling.inner),
    )
