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
        if path.is_dir():
            raise FoldError(f"{path}: it is a folder{_hint_at_files_in(path)}")
        raise FoldError(
            f"{path}: unknown format; a weights file ends in {', '.join(SUFFIXES)}. "
            "`numbn fold` also takes .keras, .onnx and .pb graphs, which need no plan"
        )
    return _FORMATS[path.suffix.lower()]


def _hint_at_files_in(folder: Path) -> str:
    """Point to the weights in a folder such as `save_pretrained` writes, an index before shards."""
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*model*.bin", "*.msgpack"):
        if found := sorted(folder.glob(pattern)):
            return f", so name the weights file in it: {found[0]}"
    return ", so name the model's file in it"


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
