"""The CPU kernel: cut the arrays into tiles, and reduce, solve and map them on some threads.

It is compiled once. The arithmetic is in an operation's `Steps`, which it is passed.
"""

from typing import Any, NamedTuple

import numpy as np

from .compiling import entry, njit
from .memory import CACHE_LINE, PAGE
from .passing import Several
from .tables import new_tables
from .threads import Machine, in_parallel
from .tiles import REDUCE_DEPTH, Tile, cut, tile_at

REDUCE, SOLVE, MAP = 1, 2, 4


class Steps(NamedTuple):
    """An operation's compiled steps, and the rows that they need in their tables."""

    centre: Any  # `channels.find_centres`, or `channels.sample_pivots`
    reduce: Any  # `planar.reduce` or `interleaved.reduce`
    merge: Any  # `channels.merge`
    solve: Any  # `channels.solve`
    apply: Any  # `planar.apply` or `interleaved.apply`
    pivots: int  # 1 if each chunk has a pivot of its own, and otherwise 0
    sums: int  # 0 if the operation does not reduce
    coefficients: int  # the most that `reduce` or `apply` takes


class Operands(NamedTuple):
    inputs: Several  # matrices of shape (outer, channels × inner). x is the first
    outputs: Several
    given: Several  # per-channel arrays. An absent one is empty
    written: Several
    settings: Several  # floats
    mask: np.ndarray  # bytes of shape (outer, inner), or empty


class Columns(NamedTuple):
    """Room for the interleaved loops, which need an entry for each column of the data."""

    coefficients: Any
    sums: Any
    mask: Any  # a row for each of the rows that are taken together


class Workspace(NamedTuple):
    """Tables of float64, with a column for each channel or each column of a group."""

    groups: np.ndarray  # for each group in hand: its coefficients, then each chunk's partial sums
    threads: np.ndarray  # for each thread: the centres of its tile, then its `Columns`
    masks: np.ndarray  # and the bytes of those


@entry
def run(steps: Steps, operands: Operands, shape: tuple[int, ...], machine: Machine) -> None:
    """Run an operation on arrays of shape (outer, channels, inner).

    `shape` has those three, then how many ghost batches there are, and the rows of each but the
    last. Without ghosts, the batch is one.
    """
    inputs, outputs, threads = operands.inputs, operands.outputs, machine.threads
    itemsize = inputs.members[0].itemsize
    cached = machine.group_bytes // (inputs.count * itemsize)
    tiles = cut(shape, steps.sums, _has_gaps(inputs), threads, cached)
    nbytes = shape[0] * shape[1] * shape[2] * itemsize * (inputs.count + outputs.count)
    streams = nbytes >= machine.call_bytes and _can_stream(inputs, outputs)

    # Where the threads can take whole groups evenly, each maps what it has just read. Otherwise
    # they share the chunks of a group, and so must meet before and after its solve.
    groups, chunks = tiles.groups, tiles.bands * tiles.pieces
    by_groups = chunks == 1 or (steps.sums > 0 and (groups % threads == 0 or groups >= 8 * threads))

    # With nothing to sum and no result to write, each thread can solve for itself.
    at_once = by_groups or not (steps.sums or operands.written.count)

    rows = steps.coefficients + chunks * (1 + steps.pivots + steps.sums)
    workspace = Workspace(
        new_tables(np.float64, threads if at_once else groups, rows, tiles.channel_room),
        new_tables(np.float64, threads, 2 * steps.coefficients + steps.sums, tiles.column_room),
        new_tables(np.uint8, threads, REDUCE_DEPTH, tiles.column_room),
    )
    to_do = (REDUCE if steps.sums else 0) | SOLVE | (MAP if outputs.count else 0)
    while to_do:
        now = to_do if at_once else to_do & -to_do  # all that is left, or the first of it
        job = now, steps, operands, tiles, by_groups, at_once, streams, workspace
        in_parallel(work, job, machine, threads if at_once or now != SOLVE else 1)
        to_do -= now


@njit
def work(thread: int, threads: int, job: Any) -> None:
    """Take one thread's share of the tiles through the steps that are due `now`."""
    now, steps, operands, tiles, by_groups, at_once, streams, workspace = job
    inputs, outputs, given, written, settings, mask = operands
    own, most = workspace.threads[thread], steps.coefficients
    columns = Columns(own[most:], own[2 * most :], workspace.masks[thread])
    chunks, fields = tiles.bands * tiles.pieces, 1 + steps.pivots + steps.sums

    # The tiles are numbered group by group.
    unit = chunks if by_groups else 1
    units = tiles.groups * chunks // unit
    start, stop = units * thread // threads * unit, units * (thread + 1) // threads * unit
    for group in range(start // chunks, (stop + chunks - 1) // chunks if start < stop else 0):
        first_chunk, end_chunk = max(start - group * chunks, 0), min(stop - group * chunks, chunks)
        coefficients = workspace.groups[thread if at_once else group]
        partials = coefficients[most:]  # each chunk's count, its pivots if it has any, and its sums

        if now & REDUCE:
            for chunk in range(first_chunk, end_chunk):
                tile, partial = tile_at(tiles, group, chunk), partials[chunk * fields :]
                centres, sums = partial[1:] if steps.pivots else own, partial[1 + steps.pivots :]
                count, first_valid = _count_valid(mask, tile)
                _start_sums(partial, fields, count)
                if count:
                    steps.centre(inputs, given, settings, tile, first_valid, centres)
                    steps.reduce(inputs, mask, settings, tile, centres, sums, columns)
                if steps.pivots and _move_far_pivots(inputs, count, tile, centres, sums):
                    steps.reduce(inputs, mask, settings, tile, centres, sums, columns)

        if now & SOLVE:
            tile, gap = tile_at(tiles, group, first_chunk), 1
            while gap < chunks and steps.sums:  # the chunks merge pairwise, in a fixed order
                for chunk in range(0, chunks - gap, 2 * gap):
                    left, right = partials[chunk * fields :], partials[(chunk + gap) * fields :]
                    steps.merge(tile.channels, left, right)
                gap *= 2
            steps.solve(given, written, settings, tile, partials, coefficients)

        if now & MAP:
            for done in range(end_chunk - first_chunk):  # what was read last is still in the cache
                tile = tile_at(tiles, group, end_chunk - 1 - done)
                steps.apply(inputs, outputs, mask, settings, tile, coefficients, columns, streams)


@njit
def _start_sums(partial: np.ndarray, fields: int, count: int) -> None:
    for field in range(fields):
        for channel in range(partial.shape[1]):
            partial[field, channel] = 0.0 if field else count


@njit
def _count_valid(mask: np.ndarray, tile: Tile) -> tuple[int, tuple[int, int]]:
    """How many of a channel's values in the tile count, and the row and position of the first."""
    if not mask.size:
        return (tile.bottom - tile.top) * (tile.right - tile.left), (tile.top, tile.left)
    flags = mask.reshape(mask.size)
    count, first = 0, tile.top * tile.inner + tile.left
    is_whole = tile.right - tile.left == tile.inner  # then its rows are one run of bytes
    run = tile.inner * (tile.bottom - tile.top) if is_whole else tile.right - tile.left
    for row in range(tile.top, tile.top + 1 if is_whole else tile.bottom):
        start = row * tile.inner + tile.left
        first = first if count else start
        for at in range(np.uintp(start), np.uintp(start + run)):  # unsigned, so that it vectorizes
            count += flags[at] != 0
    while count and not flags[first]:
        first += 1
    return count, (first // tile.inner, first % tile.inner)


@njit
def _move_far_pivots(
    inputs: Several, count: int, tile: Tile, pivots: np.ndarray, sums: np.ndarray
) -> bool:
    """Move each pivot that lay over 4σ from its mean to that mean, and if any did, clear the sums.

    Such a pivot costs digits of the variance. Only float64 data has none to spare.
    """
    if inputs.members[0].itemsize < 8:
        return False
    has_moved = False
    for channel in range(tile.channels):
        sum_e, sum_ee = sums[0, channel], sums[1, channel]
        if 17.0 * sum_e * sum_e > 16.0 * count * sum_ee:
            pivots[0, channel] += sum_e / count
            has_moved = True
    for channel in range(tile.channels if has_moved else 0):
        sums[0, channel] = sums[1, channel] = 0.0
    return has_moved


@njit
def _has_gaps(inputs: Several) -> bool:
    """Do the rows of some input lie apart?"""
    for number in range(inputs.count):
        matrix = inputs.members[number]
        if matrix.strides[0] != matrix.shape[1] * matrix.itemsize:
            return True
    return False


@njit
def _can_stream(inputs: Several, outputs: Several) -> bool:
    """Outputs that are written past the cache must be aligned alike. Nor is that fast if one is an
    input, whose lines are in the cache already, or if two compete for their places in it."""
    fits = True
    for number in range(outputs.count):
        address = np.intp(outputs.members[number].ctypes.data)
        apart = address - np.intp(outputs.members[max(number - 1, 0)].ctypes.data)
        fits &= address % outputs.members[0].itemsize == 0
        fits &= number == 0 or (apart % CACHE_LINE == 0 and apart % PAGE != 0)
        for other in range(inputs.count):
            fits &= address != np.intp(inputs.members[other].ctypes.data)
    return fits
