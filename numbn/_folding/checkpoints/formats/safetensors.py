"""The safetensors format. The record is an entry of its metadata."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ...._common import named
from ...algebra import Array, FoldError
from .checkpoint import RECORD, Checkpoint
from .edit import Edit, Entry
from .source import outline

_FAMILIES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}  # and the bits
_OTHER_TYPES = {
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_PACKED = ("F4", "F6_E2M3", "F6_E3M2")


class Safetensors(Checkpoint):
    name = "safetensors"
    suffixes = (".safetensors",)
    loads_copies = True

    def _open(self, resources: ExitStack) -> None:
        # Opening checks that the tensors fill the rest of the file, with no gap. NumPy reads them,
        # as the library gives float8 only from a copy of the whole file.
        with safetensors.safe_open(self.path, "numpy", backend="pread") as file:
            self.metadata: dict[str, str] = file.metadata() or {}
            self.stored: list[str] = file.offset_keys()
            self._check_size(self._file_size, len(self.stored))
            self._places: dict[str, tuple[int, np.dtype[Any]]] = {}
            start = self._file_size
            for key in reversed(self.stored):
                header = file.get_slice(key)
                shape, dtype = header.get_shape(), _type_of(key, header.get_dtype())
                start -= math.prod(shape) * dtype.itemsize
                self._places[key], self.outlines[key] = (start, dtype), outline(shape)
        self._omitted = omitted_twins(self.metadata, self._places)
        self.outlines = {key: self.outlines[key] for key in self.stored}
        self.outlines |= {key: self.outlines[twin] for key, twin in self._omitted.items()}
        self.ties = ties_of(self._omitted)
        self.record = self.metadata.get(RECORD)

    def _load(self, key: str) -> Array:
        start, dtype = self._places[self._omitted.get(key, key)]
        like = self.outlines[key]
        return np.fromfile(self.path, dtype, like.size, offset=start).reshape(like.shape)

    def _write(self, path: Path, edit: Edit, record: str) -> None:
        keys = self.stored + orphans(self._omitted, edit)
        save(path, edit.entries(keys), self, self.metadata | {RECORD: record})


def save(path: Path, entries: Iterable[Entry], source: Checkpoint, metadata: dict[str, str]) -> int:
    """Write one file, and return the bytes of its tensors."""
    arrays = {entry.key: entry.array(source.load) for entry in entries}
    safetensors.numpy.save_file(arrays, path, metadata or None)
    return sum(array.nbytes for array in arrays.values())


def omitted_twins(metadata: Mapping[str, Any], stored: Collection[str]) -> dict[str, str]:
    """Map each tied tensor that `save_model` left out to the one that it stored."""
    return {
        key: twin
        for key, twin in metadata.items()
        if key not in stored and isinstance(twin, str) and twin in stored
    }


def ties_of(omitted: dict[str, str]) -> dict[str, str]:
    return omitted | {twin: key for key, twin in omitted.items()}


def orphans(omitted: dict[str, str], edit: Edit) -> list[str]:
    """Return the omitted tensors that must now be stored, as their twin goes."""
    return [key for key, twin in omitted.items() if twin in edit.removed]


def _type_of(key: str, code: str) -> np.dtype[Any]:
    if code in _PACKED:
        raise FoldError(f"{key!r} has the packed type {code}: fold before quantizing")
    name = _OTHER_TYPES.get(code) or re.sub("[A-Z]+", lambda family: _FAMILIES[family[0]], code)
    return named(name)
