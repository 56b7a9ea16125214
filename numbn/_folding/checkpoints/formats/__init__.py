"""Weights files. A format is a `Checkpoint` in a file of its own, listed here."""

import re
import stat
from pathlib import Path

from ...._common import atomic_write
from ...algebra import FoldError, about
from .checkpoint import Checkpoint
from .edit import Edit
from .hdf5 import Hdf5
from .npz import Npz
from .pytorch import PyTorch
from .safetensors import Safetensors

__all__ = ["SUFFIXES", "Edit", "format_of", "read", "read_unfolded", "write"]

_FORMATS: dict[str, type[Checkpoint]] = {
    suffix: format for format in (Safetensors, Npz, Hdf5, PyTorch) for suffix in format.suffixes
}
SUFFIXES = tuple(_FORMATS)


def format_of(path: Path) -> type[Checkpoint]:
    if path.suffix.lower() not in _FORMATS:
        raise FoldError(
            f"{path}: unknown format; a weights file ends in {', '.join(SUFFIXES)}. "
            "`numbn fold` also takes .onnx and .pb graphs, which need no plan"
        )
    return _FORMATS[path.suffix.lower()]


def read(path: Path) -> Checkpoint:
    status, format = path.stat(), format_of(path)
    with about(str(path)):
        if not stat.S_ISREG(status.st_mode):
            raise FoldError("it is not a regular file")
        if status.st_size == 0:
            raise FoldError("the file is empty")
        try:
            return format(path)
        except (FoldError, ImportError, MemoryError, PermissionError):
            raise
        except Exception as error:  # on a damaged file, the libraries raise errors of every class
            raise FoldError(
                f"it is truncated, damaged or not in the {format.name} format ({_gist(error)})"
            ) from error


def read_unfolded(path: Path) -> Checkpoint:
    """Read a file that holds a whole model, with its norms as they were trained."""
    if re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)$", path.stem):
        raise FoldError(
            f"{path}: a layer's bias may be in another shard, so merge the shards first"
        )
    checkpoint = read(path)
    if checkpoint.record is not None:
        raise FoldError(f"{path}: the file is folded already; start from the original")
    return checkpoint


def write(checkpoint: Checkpoint, path: Path, edit: Edit, record: str) -> None:
    try:
        with atomic_write(path) as draft:
            checkpoint.write(draft, edit, record)
    except Exception as error:  # likewise on a full disk
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = cause.strerror if isinstance(cause, OSError) else None
        raise OSError(f"{path} could not be written: {reason or _gist(cause)}") from error


def _gist(error: BaseException) -> str:
    """Return the first sentence of a library's message."""
    return re.split(r"\n|\. ", str(error))[0][:160] or type(error).__name__
