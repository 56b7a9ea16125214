"""Loops for planar data, where a vector holds values of one channel.

Both take a group of channels along each row, so that short rows still make long runs in memory.
"""

from typing import Any

from .compiling import njit
from .memory import fence, load, store, stream, until_aligned, valid
from .tables import get, negative_zeros, put, zeros
from .tiles import REDUCE_DEPTH, Tile, spacing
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
    down, last = spacing(bottom - top, REDUCE_DEPTH), max(right - LANES, left)
    count = right - last  # LANES, unless a whole row is shorter
    for first_row in range(top, top + down):
        for channel in range(channels):
            own, start = get(centres, channel), (first + channel) * inner
            total, at = zeros(sums), left
            while at + LANES <= right:
                part, row = negative_zeros(sums), first_row  # summed apart, to hide the latency
                for _ in range(REDUCE_DEPTH):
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
    """Map a tile of the inputs to the outputs, a row at a time.

    Stores are slow if they are of part of a vector, or straddle two cache lines. So a row starts
    with as much as aligns them, and a vector at the end of a channel goes on into the next one,
    with coefficients from both.
    """
    first, channels, top, bottom, left, right, inner, _, _ = tile
    is_joinable = not mask.size and right - left == inner >= LANES
    streams = streams and not mask.size and inner >= LANES

    for row in range(top, bottom):
        channel, at = 0, left
        unaligned = until_aligned(outputs, row, first * inner + left) if inner >= LANES else 0
        while channel < channels:
            own, start = broadcast(get(coefficients, channel)), (first + channel) * inner
            while at + LANES <= right and not unaligned:
                found = formula(load(inputs, row, start + at, LANES), own, settings)
                if streams:
                    stream(inputs, outputs, row, start + at, found)
                else:
                    store(outputs, row, start + at, LANES, only(found, valid(mask, row, at, LANES)))
                at += LANES

            if at < right:
                is_joined = is_joinable and channel < channels - 1
                both = blend(right - at, own, broadcast(get(coefficients, channel + is_joined)))
                count = unaligned or (LANES if is_joined else right - at)
                found = formula(load(inputs, row, start + at, count), both, settings)
                if streams and count == LANES:
                    stream(inputs, outputs, row, start + at, found)
                else:
                    store(outputs, row, start + at, count, only(found, valid(mask, row, at, count)))
                at, unaligned = at + count, 0
            if at >= right:
                channel, at = channel + 1, left + at - right
    if streams:
        fence()
