"""Cutting an (outer, channels, inner) array into tiles: a group of channels by a chunk of values.

Each channel is summed chunk by chunk, so the chunks decide its bits, and they come from the shape
alone. The groups and the order of work change no bits, and fit the threads and the caches.
"""

import math
from typing import NamedTuple

from ..maths import Names
from ..work import Work
from . import caches
from .vectors import LANES

# Sizes, in elements.
LINE = 16  # a cache line of float32
PLANAR_FROM = 32  # the `inner` from which a channel's own values fill vectors well
SHORT = 128  # a row below this spends much of its time on its ends
NARROW = 64  # an interleaved row below this is not worth a loop of its own
RUN = 8192  # of a tile's row: the prefetcher is slow to pick up a new one, and overshoots its end
SHORT_RUN = 512  # the least that it may be cut to, so that a group fits in the cache
LONG = 1024  # a channel's row from which a quarter is worth a stream of its own
CHUNK = 1 << 16  # of a tile, to outweigh its setting up
DEPTH = 512  # of one channel in a tile, to outweigh its partial sums
MOST_CHUNKS = 256  # or up to four times that, where each row is a band

TABLES = 128  # bytes, about, of sums and coefficients for each channel
CACHE_LINE = 64  # bytes
MASK_BITS = 32  # the most positions in an interleaved row that has a mask
PAGE = 4096  # bytes. Addresses a multiple of this apart compete for a place in the L1 cache


class Tiling(NamedTuple):
    outer: int
    channels: int
    inner: int
    group_size: int
    groups: int
    bands: int  # how many parts `outer` is cut into
    pieces: int  # how many parts `inner` is cut into; a chunk is a piece of a band
    repeats: int  # how many narrow interleaved rows are read as one
    is_planar: bool
    is_uncached: bool  # whether the outputs are written past the cache

    @property
    def chunks(self) -> int:
        return self.bands * self.pieces

    @property
    def spread(self) -> int:
        """How many columns of sums one channel has."""
        return LANES if self.is_planar else self.inner * self.repeats

    @property
    def columns(self) -> int:
        return self.group_size * self.spread


def is_planar(outer: int, inner: int) -> bool:
    """Interleaved loops set up each column, which takes a deep batch to pay for."""
    return inner >= PLANAR_FROM or inner >= max(8, outer) or inner == 0


def _parts_of(total: int, size: int) -> int:
    return -(-total // size)


def _round_up(number: int, step: int) -> int:
    return _parts_of(number, step) * step


def _chunks(values: int, group_size: int) -> int:
    # Two shallow chunks still beat two groups, whose threads would take turns along each row.
    by_depth = max(values // DEPTH, min(4 * values // DEPTH, 2))
    chunks = max(min(by_depth, values * group_size // CHUNK, MOST_CHUNKS), 1)
    return 1 << chunks.bit_length() - 1  # most thread counts divide a power of two


def _channel_bytes(work: Work, names: Names) -> int:
    """Of one channel, in those of the full-size arrays that are present."""
    arrays = [work.operands[name] for name in names if name in work.operands]
    return work.outer * work.inner * sum(array.dtype.itemsize for array in arrays)


def _fitted(work: Work, group_size: int) -> int:
    """A smaller group, if the map then finds it in the cache and its rows stay long enough."""
    fitting = caches.for_a_group() // (_channel_bytes(work, work.operation.inputs) + TABLES)
    shortest = _parts_of(SHORT_RUN, max(work.inner, 1))
    return min(max(fitting, shortest), group_size) if 2 * fitting + 1 >= shortest else group_size


def choose(work: Work, threads: int) -> Tiling:
    outer, channels, inner = work.outer, work.channels, work.inner
    reduces = work.operation.reduction is not None
    planar, row = is_planar(outer, inner), channels * inner
    group_size = min(max(RUN // max(inner, 1), 1), channels)
    if reduces:
        chunks = _chunks(outer * inner, group_size)
        if planar or caches.HAS_FAR_L3:  # a near L3 does not make up for cutting interleaved rows
            group_size = _fitted(work, group_size)
    else:  # no bits depend on chunks, so each thread streams one stretch of memory
        chunks = threads if outer >= 2 * threads or channels < 8 * threads else 1
        group_size = min(RUN, channels) if planar else group_size

    bands = max(min(chunks, outer), 1)
    if reduces and inner >= LONG and 0 < outer < 4 * bands:
        bands = outer  # too few rows for a sweep, which can make its own out of a single one
    pieces = max(min(chunks // bands, inner // LONG), 1)

    repeats = 1
    if not planar and 0 < row < NARROW and not work.has_gaps:
        repeats = _round_up(_parts_of(NARROW, row), LINE // math.gcd(row, LINE))
        repeats = min(repeats, MASK_BITS // inner) if work.operation.is_masked else repeats

    groups = _parts_of(channels, group_size)
    if bands * pieces < threads or (planar and reduces):
        most = channels if planar else max(row // (2 * NARROW), groups)
        groups = min(_round_up(groups, threads), most)
    group_size = _parts_of(channels, groups)
    if not planar:  # whole cache lines, so that only a row's end takes the loops' masked path
        group_size = min(_round_up(group_size, LINE // math.gcd(inner, LINE)), channels)
    groups = _parts_of(channels, group_size)
    cuts = group_size, groups, bands, pieces, repeats

    nbytes = channels * _channel_bytes(work, (*work.operation.inputs, *work.operation.outputs))
    is_uncached = nbytes >= caches.for_a_call(threads, (inner if planar else row * repeats) < SHORT)
    return Tiling(outer, channels, inner, *cuts, planar, is_uncached)


def is_fused(tiling: Tiling, threads: int) -> bool:
    """Can the threads take whole groups evenly? Then each maps what it has just read."""
    return tiling.chunks == 1 or tiling.groups % threads == 0 or tiling.groups >= 8 * threads
