"""What every format of weights file provides, and the limits on what it may hold."""

import re
import stat
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import ClassVar

from ...._common import atomic_write
from ...algebra import Array, FoldError, about
from .edit import Edit
from .source import Source, check_entries

RECORD = "numbn"  # the name under which a folded file holds the record of its fold

_MAX_BYTES = 32 << 30
# Trained weights hardly compress. Only a small file may unpack to a large multiple of its size.
_MAX_EXPANSION = 100
_ALWAYS_ALLOWED = 1 << 30


class Checkpoint(Source):
    """An open weights file. A format supplies `_open`, `_load` and `_write`."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.parts: list[Path] = []  # the other files that hold its arrays
        self.record: str | None = None
        status = path.stat()
        self._file_size = status.st_size
        with self._reading(), ExitStack() as resources:
            if not stat.S_ISREG(status.st_mode):
                raise FoldError("it is not a regular file")
            if status.st_size == 0:
                raise FoldError("the file is empty")
            self._check_size(self._file_size)
            self._open(resources)
            self.close = resources.pop_all().close

    def load(self, key: str) -> Array:
        with self._reading():
            return self._load(key)

    def write(self, output: Path, edit: Edit, record: str) -> None:
        """Write the file again, with `edit` and `record` and no other change. Call it once."""
        try:
            with self._drafting(output) as draft:
                self._write(draft, edit, record)
        except (FoldError, MemoryError):
            raise
        except Exception as error:  # on a full disk, the libraries raise errors of every class
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            reason = cause.strerror if isinstance(cause, OSError) else None
            raise OSError(f"{output} could not be written: {reason or _gist(cause)}") from error

    def parts_of(self, output: Path, edit: Edit) -> list[Path]:
        """Return the files that `write` would put beside `output`."""
        return []

    @abstractmethod
    def _open(self, resources: ExitStack) -> None:
        """Fill in the attributes, after calling `_check_size` on what the file declares."""

    @abstractmethod
    def _load(self, key: str) -> Array: ...

    @abstractmethod
    def _write(self, path: Path, edit: Edit, record: str) -> None: ...

    def _drafting(self, output: Path) -> AbstractContextManager[Path]:
        return atomic_write(output)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with about(str(self.path)):
            try:
                yield
            except (FoldError, ImportError, MemoryError, PermissionError):
                raise
            except Exception as error:  # likewise on a damaged file
                if "allocate memory" in str(error):
                    raise MemoryError from error
                raise FoldError(
                    f"it is truncated, damaged or not in the {self.name} format ({_gist(error)})"
                ) from error

    def _check_size(self, declared: int, entries: int = 0) -> None:
        limit = min(_MAX_BYTES, max(_ALWAYS_ALLOWED, _MAX_EXPANSION * self._file_size))
        if declared > limit:
            raise FoldError(
                f"it declares {declared / 2**30:,.1f} GiB of data, over the limit of "
                f"{limit / 2**30:.1f} GiB for a file of its size"
            )
        check_entries(entries)


def _gist(error: BaseException) -> str:
    """Return the first sentence of a library's message."""
    return re.split(r"\n|\. ", str(error))[0][:160] or type(error).__name__
