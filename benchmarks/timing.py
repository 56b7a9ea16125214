"""Timing several contenders fairly on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

_QUIET = 0.03  # seconds for the previous contender's threads to stop spinning
_WARM_UP = 0.01
_TURN = 0.03
_SLOW = 0.3  # a call this long gains nothing from a warm cache


def _samples(call: Callable[[], Any], seconds: float) -> list[float]:
    samples: list[float] = []
    start = deadline = time.perf_counter()
    deadline += seconds
    while start < deadline:
        call()
        end = time.perf_counter()
        samples.append(end - start)
        start = end
    return samples


def race(calls: Mapping[str, Callable[[], Any]], rounds: int = 7) -> dict[str, float]:
    """Seconds per call. The contenders take turns, and each gets the median of its turns."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_QUIET)
            if min(turns[name], default=0.0) < _SLOW:
                _samples(call, _WARM_UP)
            turns[name].append(statistics.median(_samples(call, _TURN)))
    return {name: statistics.median(times) for name, times in turns.items()}
