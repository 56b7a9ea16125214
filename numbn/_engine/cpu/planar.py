"""Loops for planar data, where a vector holds values of one channel.

Both take a group of channels along each row, so that short rows still make long runs in memory.
"""

from typing import Any

from .compiling import njit
from .memory import fence, load, store, stream, until_aligned, valid
from .tables import get, negative_zeros, put, zeros
from .tiles import Tile, part_of, reduce_depth, spacing, splits_rows
from .vectors import LANES, across, blend, broadcast, only, plus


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
    first, channels, top, bottom, left, right, inner, _, _ = tile
    depth = reduce_depth(inputs)
    along = part_of(right - left, depth) if splits_rows(tile) else 0
    down = bottom - top if along else spacing(bottom - top, depth)
    last = max(right - LANES, left)
    count = right - last  # LANES, unless a whole row is shorter
    for first_row in range(top, top + down):
        for channel in range(channels):
            own, start = get(centres, channel), (first + channel) * inner
            total, at = zeros(sums), left + depth * along
            for column in range(left, left + along, LANES):
                part, total = _apart(total, sums)
                for turn in range(depth):
                    each = column + turn * along
                    found = terms(load(inputs, first_row, start + each, LANES), own, settings)
                    part = plus(part, only(found, valid(mask, first_row, each, LANES)))
                total = plus(total, part)

            while at + LANES <= right:
                (part, total), row = _apart(total, sums), first_row
                for _ in range(depth):
                    found = terms(load(inputs, row, start + at, LANES), own, settings)
                    part = plus(part, only(found, valid(mask, row, at, LANES)))
                    row += down
                    if row >= bottom:
                        break
                total, at = plus(total, part), at + LANES

            # The last vector is moved back to end with the row, and its first lanes are left out.
            if at < right:
                part, row = negative_zeros(sums), first_row
                while row < bottom:
                    found = terms(load(inputs, row, start + last, count), own, settings)
                    part = plus(part, only(found, valid(mask, row, last, count)))
                    row += down
                total = plus(total, blend(at - last, zeros(sums), blend(count, part, zeros(sums))))
            put(sums, channel, plus(get(sums, channel), across(total)))


@njit
def _apart(total: Any, sums: Any) -> Any:
    """What one turn of a loop adds to, and what is added to that afterwards.

    A turn starts from nothing, so that it need not wait for the last one's additions. But two sets
    of many sums would not fit in the registers.
    """
    return (negative_zeros(sums), total) if len(total) <= 2 else (total, negative_zeros(sums))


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
    """Map a tile of the inputs to the outputs: two rows at a time, or the two halves of one.

    Stores are slow if they are of part of a vector, or straddle two cache lines. So a row starts
    with as much as aligns them, and a vector at the end of a channel goes on into the next one,
    with coefficients from both.
    """
    first, channels, top, bottom, left, right, inner, _, _ = tile
    is_joinable = not mask.size and right - left == inner >= LANES
    streams = streams and not mask.size and inner >= LANES
    is_halved = splits_rows(tile) and not streams
    down = bottom - top if streams or is_halved else spacing(bottom - top, 2)

    for first_row in range(top, top + down):
        channel, at = 0, left
        unaligned = until_aligned(outputs, first_row, first * inner + left) if inner >= LANES else 0
        while channel < channels:
            own, start = broadcast(get(coefficients, channel)), (first + channel) * inner
            if is_halved and not unaligned:
                half = part_of(right - at, 2)
                for column in range(at, at + half, LANES):
                    for each in (column, column + half):
                        found = formula(load(inputs, first_row, start + each, LANES), own, settings)
                        found = only(found, valid(mask, first_row, each, LANES))
                        store(outputs, first_row, start + each, LANES, found)
                at += 2 * half

            while at + LANES <= right and not unaligned:
                row = first_row
                for _ in range(2):
                    found = formula(load(inputs, row, start + at, LANES), own, settings)
                    if streams:
                        stream(inputs, outputs, row, start + at, found)
                        break
                    store(outputs, row, start + at, LANES, only(found, valid(mask, row, at, LANES)))
                    row += down
                    if row >= bottom:
                        break
                at += LANES

            if at < right:
                is_joined = is_joinable and channel < channels - 1
                both = blend(right - at, own, broadcast(get(coefficients, channel + is_joined)))
                count = unaligned or (LANES if is_joined else right - at)
                row = first_row
                for _ in range(2):
                    found = formula(load(inputs, row, start + at, count), both, settings)
                    if streams and count == LANES:
                        stream(inputs, outputs, row, start + at, found)
                        break
                    store(outputs, row, start + at, count, only(found, valid(mask, row, at, count)))
                    row += down
                    if row >= bottom:
                        break
                at, unaligned = at + count, 0
            if at >= right:
                channel, at = channel + 1, left + at - right
    if streams:
        fence()
