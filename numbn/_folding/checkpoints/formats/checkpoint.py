"""What every format of weights file provides, and the limits on what it may hold."""

from abc import abstractmethod
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import ClassVar

from ...._common import atomic_write
from ...algebra import Array, FoldError
from ...untrusted import check_declared_size, check_regular, first_sentence, reading
from .edit import Edit
from .source import Source, check_entries

RECORD = "numbn"  # the name under which a folded file holds the record of its fold

_MAX_BYTES = 32 << 30


class Checkpoint(Source):
    """An open weights file. A format supplies `_open`, `_load` and `_write`."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.parts: list[Path] = []  # the other files that hold its arrays
        self.record: str | None = None
        check_regular(path)
        self._file_size = path.stat().st_size
        with self._reading(), ExitStack() as resources:
            if self._file_size == 0:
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
            raise OSError(
                f"{output} could not be written: {reason or first_sentence(cause)}"
            ) from error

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

    def _reading(self) -> AbstractContextManager[None]:
        return reading(self.path, f"not in the {self.name} format")

    def _check_size(self, declared: int, entries: int = 0) -> None:
        check_declared_size(declared, self._file_size, at_most=_MAX_BYTES)
        check_entries(entries)
