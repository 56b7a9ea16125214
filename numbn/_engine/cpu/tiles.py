"""Cutting an (outer, channels, inner) array into tiles: a group of channels by a chunk of values.

Each channel is summed chunk by chunk, so the chunks decide its bits, and come from the shape
alone. The groups change no bits, and are fitted to the threads and the caches.
"""

from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic, register_jitable

from .compiling import inlined, njit
from .vectors import INT64, LANES

# A loop takes up to this many rows together, from far apart. The prefetcher follows each as a
# stream of its own, and several streams get up to twice one's bandwidth from memory. A reduction
# writes nothing, so it can follow more streams, and then fetches its sums less often. A vector of 8
# lanes is half a cache line, which must stay in L1 for a second turn. Too many streams evict it.
MAP_DEPTH, REDUCE_DEPTH, _MOST_STREAMS = (3, 4, 9) if LANES == 8 else (4, 8, 48)

# Sizes, in elements.
_LINE = 16  # a cache line of float32
_PLANAR_FROM = 64  # the `inner` from which a channel's own values fill vectors well
_NARROW = 64  # an interleaved row below this is not worth a loop of its own
_RUN = 8192  # a tile's row: the prefetcher is slow to pick up a new one, and overshoots its end
_SHORTEST_RUN = 512  # the least that it may be cut to, so that a group fits in the cache
_CHUNK = 1 << 16  # a tile, to outweigh its setting up
_VALUES = 512  # one channel's part of a tile, to outweigh its partial sums
_MOST_CHUNKS = 256


class Tiles(NamedTuple):
    outer: int
    channels: int
    inner: int
    ghost_rows: int  # of each ghost batch but the last
    group_size: int
    groups: int  # of all the ghosts together
    bands: int  # how many parts a ghost's rows are cut into
    pieces: int  # how many parts `inner` is cut into. A chunk is a piece of a band
    repeats: int  # how many narrow interleaved rows are read as one
    channel_room: int  # the length of a table with an entry for each channel of a group
    column_room: int  # and of one with an entry for each column


class Tile(NamedTuple):
    first: int  # channel
    channels: int
    top: int  # the range of `outer`
    bottom: int
    left: int  # the range of `inner`
    right: int
    inner: int
    repeats: int
    skip: int  # the entries of earlier ghosts, in an array that has a row for each


@register_jitable
def is_planar(outer: int, inner: int) -> bool:
    """Planar loops pay for the end of each channel's row, and more if that is part of a vector.
    Interleaved loops set up each column, which takes a deep batch to pay for."""
    is_long = inner >= (_PLANAR_FROM if inner % _LINE else _PLANAR_FROM // 2)
    return is_long or (inner >= 8 and inner >= outer)


@inlined
def _parts_of(total: int, size: int) -> int:
    return (total + size - 1) // size


@inlined
def _lowest_bit(number: int) -> int:
    return number & -number


@njit
def cut(shape: tuple[int, ...], sums: int, has_gaps: bool, threads: int, cached: int) -> Tiles:
    """The tiles for an operation that takes some `sums`, on threads that can each keep `cached`
    elements of an input in their cache."""
    all_rows, channels, inner, ghosts, outer = shape
    if inner == 0:
        all_rows, outer, inner = 0, 0, 1
    threads = _parts_of(threads, ghosts)
    planar, row, values = is_planar(outer, inner), channels * inner, outer * inner
    group_size = min(max(_RUN // inner, 1), channels)

    most, chunks = min(values // _VALUES, values * group_size // _CHUNK, _MOST_CHUNKS), 1
    # Two shallow chunks still beat two groups, whose threads would take turns along each row.
    if not planar and 4 * outer >= _VALUES and 2 * values * group_size >= _CHUNK:
        most = max(most, 2)
    while 2 * chunks <= most:  # most thread counts divide a power of two
        chunks *= 2
    bands = min(chunks, max(outer // MAP_DEPTH, 1))
    is_one_pass = not sums and outer >= 2 * threads
    if is_one_pass:  # no bits depend on the chunks then, so each thread takes one stretch of memory
        chunks = bands = threads
        group_size = min(_RUN, channels) if planar else group_size
    pieces = max(min(chunks // bands, inner // _RUN), 1)

    repeats = 1
    if not planar and not has_gaps:
        whole_lines = _LINE // _lowest_bit(row | _LINE)
        if row < _NARROW or (row < _SHORTEST_RUN and outer >= 64 * whole_lines * bands):
            repeats = _parts_of(_NARROW, row * whole_lines) * whole_lines

    # With a smaller group, the map finds in the cache what the sums have just read.
    fitting, shortest = cached // max(values, 1), _parts_of(_SHORTEST_RUN, inner)
    if planar and sums and 2 * fitting + 1 >= shortest:
        group_size = min(max(fitting, shortest), group_size)
    groups = _parts_of(channels, group_size)
    if repeats == 1 and ((planar and not is_one_pass) or bands < threads):
        most = channels if planar else max(row // (2 * _NARROW), groups)
        groups = min(_parts_of(groups, threads) * threads, most)
    group_size = _parts_of(channels, groups)
    if not planar:  # whole cache lines, so that only the end of a row has part of a vector
        step = _LINE // _lowest_bit(inner | _LINE)
        group_size = min(_parts_of(group_size, step) * step, channels)

    # A table has a line to spare, for vectors that pass its end.
    padded = (_parts_of(group_size, _LINE) + 1) * _LINE
    columns = (_parts_of(group_size * inner * repeats, _LINE) + 1) * _LINE
    groups = ghosts * _parts_of(channels, group_size)
    cuts = group_size, groups, bands, pieces, repeats
    rooms = padded, padded if planar else columns
    members = (all_rows, channels, inner, outer, *cuts, *rooms)
    return Tiles(*members)


@inlined
def _start(part: int, parts: int, total: int, step: int) -> int:
    """Where one of several even parts starts, at a multiple of `step`."""
    return total if part == parts else total * part // parts // step * step


@njit
def tile_at(tiles: Tiles, group: int, chunk: int) -> Tile:
    outer, channels, inner, ghost_rows, group_size, groups, bands, pieces, repeats, _, _ = tiles
    of_a_ghost = _parts_of(channels, group_size)
    ghost, first = group // of_a_ghost, group % of_a_ghost * group_size
    start, band, piece = ghost * ghost_rows, chunk // pieces, chunk % pieces
    rows = outer - start if group + of_a_ghost >= groups else ghost_rows
    top, bottom = _start(band, bands, rows, repeats), _start(band + 1, bands, rows, repeats)
    left, right = _start(piece, pieces, inner, _LINE), _start(piece + 1, pieces, inner, _LINE)
    count, skip = min(group_size, channels - first), ghost * channels
    return Tile(first, count, start + top, start + bottom, left, right, inner, repeats, skip)


@intrinsic
def reduce_depth(typing: Any, inputs: Any) -> Any:
    """How many rows of these inputs a reduction takes together. A constant, so its loop unrolls."""
    depth = min(_MOST_STREAMS // len(inputs.members), REDUCE_DEPTH)
    return types.intp(inputs), lambda *_: INT64(depth)


@inlined
def splits_rows(tile: Tile) -> bool:
    """Does a planar loop take parts of one row together, in place of several rows?"""
    return tile.bottom - tile.top == 1 or tile.right - tile.left >= _RUN


@inlined
def part_of(length: int, parts: int) -> int:
    """The length of each such part: an odd number of cache lines, for the reason in `spacing`."""
    return max((length // (parts * _LINE) - 1) | 1, 0) * _LINE


@njit
def spacing(rows: int, depth: int) -> int:
    """How far apart the rows lie that a loop takes together, so that it needs at most `depth`.

    That is odd where it can be, since streams a power of two apart compete for the cache's sets.
    """
    apart = _parts_of(rows, depth)
    return min(apart | 1, rows) if apart > 16 else apart
