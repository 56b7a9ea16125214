"""Tables and progress. Names come from users' files, so all text goes through `printable`."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Self

_WIDEST_COLUMN = 100  # a longer cell juts out, and the other rows are not padded to match it


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a title, aligned columns and an empty line, or nothing if there are no rows."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    if len(cells) == 1:
        return
    widths = [
        max(len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN)
        for column in zip(*cells, strict=True)
    ]
    print(title)
    for row in cells:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    print()


class Progress:
    """Shows the current step on standard error.

    A terminal gets one line that is rewritten and at last erased. A log gets a new line every few
    seconds, and so nothing from quick work.
    """

    _SECONDS_BETWEEN_LINES = 2

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._last_line = monotonic()
        self._width = 0

    def __call__(self, step: str) -> None:
        if self._quiet:
            return
        if sys.stderr.isatty():
            self._rewrite(printable(step)[: shutil.get_terminal_size().columns - 1])
        elif monotonic() - self._last_line >= self._SECONDS_BETWEEN_LINES:
            print(printable(step), file=sys.stderr, flush=True)
            self._last_line = monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            self._rewrite("")

    def _rewrite(self, line: str) -> None:
        print(line.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(line)
