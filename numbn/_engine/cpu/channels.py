"""The steps on a group of channels that lie around the loops over its data."""

from typing import NamedTuple

from .chunks import Census
from .records import Parameters, Pointer, Routine, Streams, Table
from .steps import ENOUGH, GO_ON, Place, enter, run
from .streams import load_some, moved, sample
from .tables import fetch, get, keep, of_chunk, put, read_parameters, write_parameters
from .vectors import LANES, Vectors


class Sampling(NamedTuple):
    x: Streams
    census: Pointer[Census]
    pivots: Table
    inner: int


def sample_pivots(record: Pointer[Sampling], place: Pointer[Place]) -> int:
    """Where the mean is still to be found, a channel's first valid value stands in for it."""
    x, census, pivots, inner = enter(record, place)
    values, row, position = census[0]
    first, channels = moved(x, row, position), place[0].channels
    if values and inner == 1:
        for channel in range(0, channels, LANES):
            keep(pivots, channel, load_some(first, channel, channels - channel))
    else:
        for channel in range(channels):
            put(pivots, channel, sample(first, channel * inner) if values else (0.0,))
    return GO_ON


class Improving(NamedTuple):
    partials: Table
    pivots: Table


def improve_pivots(record: Pointer[Improving], place: Pointer[Place]) -> int:
    """Move each pivot that lay over 4σ from its mean to that mean, and go on if any did.

    Such a pivot costs digits of the variance. Only float64 data has none to spare.
    """
    step, outcome = enter(record, place), ENOUGH
    for channel in range(place[0].channels):
        m, pivot, sum_e, sum_ee = get(step.partials, channel)
        if 17.0 * sum_e * sum_e > 16.0 * m * sum_ee:
            put(step.pivots, channel, (pivot + sum_e / m,))
            outcome = GO_ON
    return outcome


class Merging(NamedTuple):
    function: Routine
    partials: Table
    chunks: int


def merge(record: Pointer[Merging], place: Pointer[Place]) -> int:
    """Merge the chunks' sums pairwise, in a fixed order, into the first chunk's."""
    function, partials, chunks = enter(record, place)
    gap = 1
    while gap < chunks:
        for chunk in range(0, chunks - gap, 2 * gap):
            left, right = of_chunk(partials, chunk), of_chunk(partials, chunk + gap)
            for channel in range(0, place[0].channels, LANES):
                keep(left, channel, run(function, fetch(left, channel), fetch(right, channel)))
        gap *= 2
    return GO_ON


class Solving(NamedTuple):
    function: Routine
    sums: Table
    given: Parameters
    settings: Vectors
    results: Parameters
    coefficients: Table


def solve(record: Pointer[Solving], place: Pointer[Place]) -> int:
    function, sums, given, settings, results, coefficients = enter(record, place)
    first, channels, channel = place[0].first, place[0].channels, 0
    while channel < channels:
        at, left = first + channel, channels - channel
        found = run(function, fetch(sums, channel), read_parameters(given, at, left), settings)
        keep(coefficients, channel, write_parameters(results, at, left, found))
        channel += LANES
    return GO_ON
