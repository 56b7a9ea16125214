"""Where named arrays come from. A format of file is a `Checkpoint` of its own, listed here."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ...algebra import FoldError
from .checkpoint import Checkpoint
from .edit import Edit, Entry
from .hdf5 import Hdf5
from .msgpack import Msgpack
from .npz import Npz
from .pytorch import PyTorch
from .safetensors import Safetensors
from .shards import Shards, check_whole
from .source import Source
from .variables import Variables

__all__ = [
    "SUFFIXES",
    "Edit",
    "Entry",
    "Source",
    "Variables",
    "format_of",
    "opened",
    "opened_unfolded",
]

_ALL: tuple[type[Checkpoint], ...] = (Safetensors, Shards, Npz, Hdf5, PyTorch, Msgpack)
_FORMATS = {suffix: format for format in _ALL for suffix in format.suffixes}
SUFFIXES = tuple(_FORMATS)


def format_of(path: Path) -> type[Checkpoint]:
    if path.suffix.lower() not in _FORMATS:
        raise FoldError(
            f"{path}: unknown format; a weights file ends in {', '.join(SUFFIXES)}. "
            "`numbn fold` also takes .keras, .onnx and .pb graphs, which need no plan"
        )
    return _FORMATS[path.suffix.lower()]


def opened(path: Path) -> closing[Checkpoint]:
    return closing(format_of(path)(path))


@contextmanager
def opened_unfolded(path: Path) -> Iterator[Checkpoint]:
    """Open a file that holds a whole model, with its norms as they were trained."""
    with opened(path) as checkpoint:
        check_whole(checkpoint)
        if checkpoint.record is not None:
            raise FoldError(f"{path}: the file is folded already; start from the original")
        yield checkpoint
