"""Guards for reading a user's file, which may be damaged or may declare any size."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .algebra import FoldError, about

# Trained weights hardly compress. Only a small file may unpack to a large multiple of its size.
_MAX_EXPANSION = 100
_ALWAYS_ALLOWED = 1 << 30


def check_declared_size(declared: int, file_size: int, at_most: float = math.inf) -> None:
    """Refuse a file that declares too many bytes of data, before they are allocated."""
    if declared > (limit := min(at_most, max(_ALWAYS_ALLOWED, _MAX_EXPANSION * file_size))):
        raise FoldError(
            f"it declares {declared / 2**30:,.1f} GiB of data, over the limit of "
            f"{limit / 2**30:,.1f} GiB for a file of its size"
        )


@contextmanager
def reading(path: Path, otherwise: str) -> Iterator[None]:
    """Turn what a library raises in the block into a refusal that names the file."""
    with about(str(path)):
        try:
            yield
        except (FoldError, ImportError, MemoryError, PermissionError):
            raise
        except Exception as error:  # on a damaged file, the libraries raise errors of every class
            if "allocate memory" in str(error):
                raise MemoryError from error
            problem = f"it is truncated, damaged or {otherwise}"
            raise FoldError(f"{problem} ({first_sentence(error)})") from error


def check_regular(path: Path) -> None:
    """Refuse a folder, or a pipe that could block for ever. A missing file raises an OSError."""
    if not path.is_file():
        path.stat()
        raise FoldError(f"{path}: it is not a regular file")


def first_sentence(error: BaseException) -> str:
    return re.split(r"\n|\. ", str(error))[0][:160] or type(error).__name__
