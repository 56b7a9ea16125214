"""Cutting an (outer, channels, inner) array into tiles: a group of channels by a chunk of values.

Each channel is summed chunk by chunk, so the chunks decide its bits, and they come from the shape
alone. The groups and the order of work change no bits, and are fitted to the threads.
"""

from typing import NamedTuple

from .vectors import LANES, inline

RUN = 1024  # elements in a row of a tile: enough for the prefetcher, and its tables fit in L1
SHORTEST_RUN = 128  # below this, an interleaved row is not worth a loop of its own
PLANAR_FROM = 32  # the `inner` from which a channel's own values fill vectors well
CHUNK_SIZE = 1 << 15  # elements in a tile, to outweigh its setting up
CHUNK_DEPTH = 512  # values of a channel in a tile, to outweigh its partial sums
MOST_CHUNKS = 256


class Tiling(NamedTuple):
    outer: int
    channels: int
    inner: int
    group_size: int
    groups: int
    bands: int  # how many parts `outer` is cut into
    pieces: int  # how many parts `inner` is cut into; a chunk is a piece of a band
    repeats: int  # how many narrow interleaved rows are read as one
    spread: int  # how many columns of sums one channel of one row has


class Tile(NamedTuple):
    channels: int
    values: int  # of each channel
    start: int  # the index of its first element
    rows: int
    stride: int  # from row to row
    inner: int  # from channel to channel
    width: int  # planar: of one channel's piece of a row. Interleaved: of the row
    rest: int  # the width of a last, short row


def is_planar(outer: int, inner: int) -> bool:
    """Interleaved loops set up each column, which takes a deep batch to pay for."""
    return inner >= PLANAR_FROM or inner >= max(LANES, outer)


def _parts_of(total: int, size: int) -> int:
    return -(-total // size)


def _round_up(number: int, step: int) -> int:
    return _parts_of(number, step) * step


def choose(outer: int, channels: int, inner: int, threads: int, reduces: bool) -> Tiling:
    planar, row = is_planar(outer, inner), channels * inner
    natural_group = min(max(RUN // max(inner, 1), 1), channels)

    depth = max(CHUNK_DEPTH, CHUNK_SIZE // natural_group)
    chunks = min(max(outer * inner // depth, 1), MOST_CHUNKS)
    chunks = 1 << chunks.bit_length() - 1  # most thread counts divide a power of two
    if not reduces:  # no bits depend on chunks, so each thread can stream one stretch of memory
        chunks = threads
        natural_group = min(RUN, channels) if planar and outer >= threads else natural_group
    bands = max(min(chunks, outer), 1)
    pieces = min(chunks // bands, max(inner // RUN, 1))

    repeats = 1
    if not planar and 0 < row < SHORTEST_RUN // 2:
        repeats = _round_up(SHORTEST_RUN // 2 // row + 1, 1 if row % LANES == 0 else LANES)

    groups = _parts_of(channels, natural_group)
    if bands * pieces < threads or (planar and reduces):
        most = channels if planar else max(row // SHORTEST_RUN, groups)
        groups = min(_round_up(groups, threads), most)
    group_size = _parts_of(channels, groups)
    if inner == 1:
        group_size = min(_round_up(group_size, 2 * LANES), channels)  # whole cache lines
    groups = _parts_of(channels, group_size)
    spread = LANES if planar else inner
    return Tiling(outer, channels, inner, group_size, groups, bands, pieces, repeats, spread)


def is_fused(tiling: Tiling, threads: int) -> bool:
    """Can the threads take whole groups evenly? Then each maps what it has just read."""
    whole = tiling.bands * tiling.pieces == 1
    return whole or tiling.groups % threads == 0 or tiling.groups >= 8 * threads


@inline
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """Where one of several even shares starts and stops."""
    return total * part // parts, total * (part + 1) // parts


@inline
def channels_of(tiling: Tiling, group: int) -> tuple[int, int]:
    """A group's first channel, and how many it has."""
    first = group * tiling.group_size
    return first, min(tiling.group_size, tiling.channels - first)


@inline
def tile_at(tiling: Tiling, planar: bool, group: int, chunk: int) -> Tile:
    first, channels = channels_of(tiling, group)
    top, bottom = share(tiling.outer, chunk // tiling.pieces, tiling.bands)
    left, right = share(tiling.inner, chunk % tiling.pieces, tiling.pieces)
    rows, inner = bottom - top, tiling.inner
    stride = tiling.channels * inner
    start = top * stride + first * inner + left
    values = rows * (right - left)
    if planar:
        return Tile(channels, values, start, rows, stride, inner, right - left, 0)
    row, repeats = channels * inner, tiling.repeats
    rest = rows % repeats * row
    return Tile(
        channels, values, start, rows // repeats, stride * repeats, inner, row * repeats, rest
    )
