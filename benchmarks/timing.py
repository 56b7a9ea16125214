"""Timing several contenders fairly on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

_QUIET = 0.03  # seconds for the previous contender's threads to stop spinning
_WARM_UP = 0.01
_TURN = 0.03
_SLOW = 0.1  # a call this long gains nothing from a warm cache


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


def turns(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Seconds per call in each round. The contenders take turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    is_slow = {name: _samples(call, 1e-9)[0] > _SLOW for name, call in calls.items()}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_QUIET)
            if not is_slow[name]:
                _samples(call, _WARM_UP)
            times[name].append(statistics.median(_samples(call, _TURN)))
            is_slow[name] = min(times[name]) > _SLOW
    return times


def race(calls: Mapping[str, Callable[[], Any]], rounds: int = 7) -> dict[str, float]:
    """The median of each contender's turns."""
    return {name: statistics.median(times) for name, times in turns(calls, rounds).items()}
