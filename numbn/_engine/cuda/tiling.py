"""How a piece of work is shared among threads. It follows from shapes and alignment alone.

An array is seen as (rows, columns, run) *packs*: the adjacent elements, 16 bytes if they can be, of
one access. A thread stays in one column, so each *lane* of its packs stays in one channel.

planar       A column is a channel, and its run is the inner axis. All lanes share that channel.
interleaved  A column is one pack of a row, with a run of 1. Each lane has its own channel.

A block serves a few columns `across`, with a *team* of threads for each, and takes one *chunk* of
their length. Few columns are cut into many chunks, which is how 3 channels fill a card.
"""

import math
from typing import NamedTuple

PACK = 16  # bytes
_SLOTS = 64  # the most lanes that a block keeps apart, which bounds its shared memory
_LINE = 128  # bytes; planar runs shorter than this waste the memory's bandwidth
_LONGEST_SPREAD = 256  # the most inner elements that are worth a sum each
_FEWEST_STEPS = 8  # fewer packs a thread would not pay for its merging
_MOST_STEPS = 64  # more would lose digits in its float32 sums


class Limits(NamedTuple):
    warp: int
    threads: int  # in a block
    blocks: int  # enough for several waves on any card
    rows: int  # the fewest for which a sum per lane is small beside the data


class Tiling(NamedTuple):
    """What a kernel is told."""

    length: int  # packs in a column: rows × run
    columns: int
    run: int
    across: int  # a power of two, at most a warp
    chunk: int  # packs


class Grid(NamedTuple):
    tiling: Tiling
    chunks: int
    blocks: int
    threads: int  # whole warps

    def shared_bytes(self, limits: Limits, slots: int, fields: int) -> int:
        return self.threads // limits.warp * self.tiling.across * slots * fields * 8


class Layout(NamedTuple):
    is_planar: bool
    lanes: int
    spread: int  # how many adjacent slots belong to one channel
    grid: Grid

    @property
    def slots(self) -> int:
        """How many sets of sums, or of coefficients, a thread keeps."""
        return 1 if self.is_planar else self.lanes

    @property
    def partials(self) -> int:
        """How many sets of sums the grid leaves behind."""
        return self.grid.chunks * self.grid.tiling.columns * self.slots


def for_data(
    limits: Limits, outer: int, channels: int, inner: int, itemsize: int, alignment: int
) -> Layout:
    """`alignment` is a power of two, up to PACK, that divides every full-size array's address."""
    if inner == 0:
        outer, inner = 0, 1
    widest = alignment // itemsize
    is_short = inner * itemsize < _LINE and outer >= limits.rows
    is_ragged = inner % widest > 0 and inner <= _LONGEST_SPREAD and outer >= 8 * limits.rows
    if inner > 1 and not is_short and not is_ragged:
        lanes = math.gcd(inner, widest)
        return Layout(True, lanes, 1, _streaming(limits, outer, channels, inner // lanes, 1))

    # Where a row is not a whole number of packs, several are taken as one.
    row = channels * inner
    joined = math.gcd(outer, widest // math.gcd(row, widest))
    joined = joined if outer >= joined * limits.rows else 1
    lanes = math.gcd(row * joined, widest)
    columns = row * joined // lanes
    across = min(_power_of_two(columns), _SLOTS // lanes, limits.warp)
    return Layout(False, lanes, inner, _streaming(limits, outer // joined, columns, 1, across))


def for_partials(limits: Limits, channels: int, partials: int, spread: int) -> Grid:
    """The partial sums are (rows, channels, spread) too. One block takes all of a channel's."""
    length = partials // channels
    team = min(_power_of_two(length // 2), limits.threads)
    across = max(limits.warp // team, 1)
    tiling = Tiling(length, channels, spread, across, length)
    return Grid(tiling, 1, _parts(channels, across), team * across)


def _streaming(limits: Limits, rows: int, columns: int, run: int, across: int) -> Grid:
    length, groups = rows * run, _parts(columns, across)
    threads = across * _power_of_two(length // _FEWEST_STEPS)
    threads = min(max(threads, limits.warp), limits.threads)
    team = threads // across
    steps = min(max(_parts(length * groups, team * limits.blocks), _FEWEST_STEPS), _MOST_STEPS)
    chunks = max(_parts(length, team * steps), 1)
    tiling = Tiling(length, columns, run, across, team * _parts(length, team * chunks))
    return Grid(tiling, chunks, groups * chunks, threads)


def _parts(whole: int, part: int) -> int:
    return -(-whole // part)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
