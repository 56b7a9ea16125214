"""How a piece of work is shared among threads. It follows from shapes and alignment alone.

An array is seen as (rows, columns, run) *packs*: the adjacent elements, 16 bytes if they can be, of
one access. A thread stays in one column, so each *lane* of its packs stays in one channel.

planar       A column is a channel, and its run is the inner axis. All lanes share that channel.
interleaved  A column is one pack of a row, with a run of 1. Each lane has its own channel.

A block serves a few columns `across`, with a *team* of threads for each, and takes one *chunk* of
their length. Few columns are cut into many chunks, which is how 3 channels fill a card.

A thread keeps a *slot* of sums or coefficients for each channel that it meets. The block's
`across × slots` *places* are its different slots.
"""

import math
from typing import NamedTuple

PACK = 16  # bytes
WARP = 32
THREADS = 256  # the most in a block
BLOCKS = 1024  # enough for several waves on any card

_MULTIPROCESSORS = 144  # a few more than an H100 has. Small work is cut finer, to give each a block
_MOST_SLOTS = 4  # eight would take over 80 registers, and leave room for fewer blocks
_MOST_PLACES = 64  # also the fewest threads in a block, so that each place has one
_LINE = 128  # bytes
_FEWEST_ROWS = 16  # for which a sum per lane is small beside the data
_LONGEST_SPREAD = 256  # the most inner elements that are worth a sum each
_FEWEST_STEPS = 8  # fewer packs a thread would not pay for its merging
_MOST_STEPS = 64  # more would lose digits in its float32 sums
_FEWEST_PACKS = 512  # fewer in a chunk would not pay for the float64 work on each of its places


class Tiling(NamedTuple):
    """What a kernel is told."""

    length: int  # packs in a column: rows × run
    columns: int
    run: int
    across: int  # a power of two, at most a warp
    chunk: int  # packs


class Layout(NamedTuple):
    is_planar: bool
    lanes: int
    spread: int  # how many adjacent slots belong to one channel
    tiling: Tiling
    threads: int  # whole warps

    @property
    def slots(self) -> int:
        return 1 if self.is_planar else self.lanes

    @property
    def places(self) -> int:
        return self.tiling.across * self.slots

    @property
    def chunks(self) -> int:
        return max(_parts(self.tiling.length, self.tiling.chunk), 1)

    @property
    def blocks(self) -> int:
        return self.chunks * _parts(self.tiling.columns, self.tiling.across)

    @property
    def partials(self) -> int:
        """How many sets of sums the grid leaves behind."""
        return self.chunks * self.tiling.columns * self.slots


def for_data(outer: int, channels: int, inner: int, itemsize: int, alignment: int) -> Layout:
    """`alignment` is a power of two, up to PACK, that divides every full-size array's address."""
    if inner == 0:
        outer, inner = 0, 1
    widest = alignment // itemsize
    is_short = inner * itemsize < _LINE // 2 and outer >= _FEWEST_ROWS
    is_ragged = inner % widest > 0 and inner <= _LONGEST_SPREAD and outer >= _FEWEST_PACKS
    if inner > 1 and not is_short and not is_ragged:
        lanes = math.gcd(inner, widest)
        return Layout(True, lanes, 1, *_streaming(outer, channels, inner // lanes, 1))

    # Where a row is not a whole number of packs, several are taken as one.
    row, widest = channels * inner, min(widest, _MOST_SLOTS)
    joined = math.gcd(outer, widest // math.gcd(row, widest))
    joined = joined if outer >= joined * _FEWEST_ROWS else 1
    lanes = math.gcd(row * joined, widest)
    rows, columns = outer // joined, row * joined // lanes

    # A block reads a whole cache line of each row, unless that would leave it a short chunk. Then
    # it reads less, down to the 32 bytes that the memory moves at once.
    across = min(_power_of_two(columns), _LINE // (lanes * itemsize), WARP)
    while (
        across > 4
        and across * lanes * itemsize > 32
        and rows >= _FEWEST_PACKS
        and rows * _parts(columns, across) < 2 * _MULTIPROCESSORS * _FEWEST_PACKS
    ):
        across //= 2
    return Layout(False, lanes, inner, *_streaming(rows, columns, 1, across))


def for_partials(channels: int, partials: int, spread: int, threads: int) -> Layout:
    """The partial sums are (rows, channels, spread) too. One block takes all of a channel's, and
    as many channels as it can, since a warp solves 32 in the time of one."""
    length = partials // channels
    across = min(max(threads // _power_of_two(length // 4), 1), WARP)
    return Layout(True, 1, 1, Tiling(length, channels, spread, across, max(length, 1)), threads)


def _streaming(rows: int, columns: int, run: int, across: int) -> tuple[Tiling, int]:
    """The tiling, and the threads in a block."""
    length, groups = rows * run, _parts(columns, across)
    threads = min(max(across * _power_of_two(length // _FEWEST_STEPS), _MOST_PLACES), THREADS)
    team = threads // across
    chunk = max(_parts(length * groups, BLOCKS), team * _FEWEST_STEPS, _FEWEST_PACKS)
    to_fill = min(_parts(_MULTIPROCESSORS, groups), length // (2 * team))
    chunks = max(length // chunk, _parts(length, team * _MOST_STEPS), to_fill, 1)
    chunk = 8 * max(_parts(length, 8 * chunks), 1)  # so that a planar chunk is whole cache lines
    return Tiling(length, columns, run, across, chunk), threads


def _parts(whole: int, part: int) -> int:
    return -(-whole // part)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
