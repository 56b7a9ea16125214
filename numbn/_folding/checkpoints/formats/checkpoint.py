"""What every format of weights file provides, and the limits on what it may hold."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from ...algebra import Array, FoldError
from .edit import Edit

RECORD = "numbn"  # the name under which a folded file holds the record of its fold

_MAX_BYTES = 32 << 30
_MAX_ENTRIES = 1_000_000
# Trained weights hardly compress. Only a small file may unpack to a large multiple of its size.
_MAX_EXPANSION = 100
_ALWAYS_ALLOWED = 1 << 30


class Checkpoint(ABC):
    """A weights file in memory. Tied weights are arrays that share their memory."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, path: Path) -> None:
        self.arrays: dict[str, Array] = {}
        self.labels: dict[str, str] = {}  # the names that users gave to Keras layers, by path
        self.record: str | None = None
        self._file_size = path.stat().st_size
        self._check_size(self._file_size)
        self._read(path)

    @abstractmethod
    def _read(self, path: Path) -> None:
        """Fill in the attributes, after calling `_check_size` on what the file declares."""

    @abstractmethod
    def write(self, path: Path, edit: Edit, record: str) -> None:
        """Write the file again, with `edit` and `record` and no other change. Call it once."""

    def _check_size(self, declared: int, entries: int = 0) -> None:
        limit = min(_MAX_BYTES, max(_ALWAYS_ALLOWED, _MAX_EXPANSION * self._file_size))
        if declared > limit:
            raise FoldError(
                f"it declares {declared / 2**30:,.1f} GiB of data, over the limit of "
                f"{limit / 2**30:.1f} GiB for a file of its size"
            )
        if entries > _MAX_ENTRIES:
            raise FoldError(f"it has more entries than the limit of {_MAX_ENTRIES:,}")
