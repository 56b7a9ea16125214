"""One measured case, and printing such as Markdown."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Cell(NamedTuple):
    shape: str
    operation: str
    nbytes: int
    seconds: dict[str, float]
    errors: dict[str, float]

    @property
    def speedup(self) -> float:
        """Over the fastest peer."""
        peers = [time for name, time in self.seconds.items() if name not in ("numbn", "floor")]
        return min(peers, default=float("nan")) / self.seconds["numbn"]

    @property
    def over_floor(self) -> float:
        return self.seconds["numbn"] / self.seconds["floor"]


def error_of(
    result: Any, expected: np.ndarray, axis: int, of: Callable[..., Any] = np.max
) -> float:
    """Relative to the largest value. Of a large result, a million evenly spread values."""
    if hasattr(result, "movedim"):  # a tensor
        result = result.detach().movedim(1, axis)
        result = result.float() if result.itemsize == 2 else result
    step = 1 if of is np.max else expected.size // 10**6 | 1
    found, wanted = (
        np.asarray(each).ravel()[::step].astype(np.float64) for each in (result, expected)
    )
    return float(of(np.abs(found - wanted)) / np.abs(wanted).max())


def print_row(*columns: object) -> None:
    first, second, *others = map(str, columns)
    print(f"| {first:<18} | {second:<20} |", *(f"{text:>9} |" for text in others), flush=True)


def print_heading(*columns: str) -> None:
    print()
    print_row(*columns)
    print_row("-" * 18, "-" * 20, *["-" * 8 + ":"] * (len(columns) - 2))


def microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"
