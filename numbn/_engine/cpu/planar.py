"""Loops for planar data, where a vector holds values of one channel.

Both take a group of channels along a few rows, so that short rows still make long runs in memory.
"""

from typing import Any

from .compiling import njit
from .memory import fence, load, store, stream, until_aligned, valid
from .tables import get, negative_zeros, put, zeros
from .tiles import MAP_DEPTH, REDUCE_DEPTH, Tile, spacing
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
    """Map a tile of the inputs to the outputs.

    Stores of part of a vector are slow. So a vector at the end of a channel goes on into the next
    one, with coefficients from both, and the stores stay as aligned as the first one was.
    """
    first, channels, top, bottom, left, right, inner, _, _ = tile
    streams = streams and not mask.size and inner >= LANES
    down = (
        bottom - top if streams else spacing(bottom - top, MAP_DEPTH)
    )  # streaming wants one row at a time
    joined = channels - 1 if not mask.size and right - left == inner >= LANES else 0

    for first_row in range(top, top + down):
        channel, at = 0, left
        unaligned = until_aligned(outputs, first_row, first * inner + left) if streams else 0
        while channel < channels:
            own, start = broadcast(get(coefficients, channel)), (first + channel) * inner
            while at + LANES <= right and not unaligned:
                row = first_row
                for _ in range(MAP_DEPTH):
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
                is_joined = channel < joined
                both = blend(right - at, own, broadcast(get(coefficients, channel + is_joined)))
                count, row = unaligned or (LANES if is_joined else right - at), first_row
                while row < bottom:
                    found = formula(load(inputs, row, start + at, count), both, settings)
                    if streams and count == LANES:
                        stream(inputs, outputs, row, start + at, found)
                        break
                    store(outputs, row, start + at, count, only(found, valid(mask, row, at, count)))
                    row += down
                at, unaligned = at + count, 0
            if at >= right:
                channel, at = channel + 1, left + at - right
    if streams:
        fence()
