"""The safetensors format. The record is an entry of its metadata."""

from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from ...._common import named
from ...algebra import FoldError
from .checkpoint import RECORD, Checkpoint
from .edit import Edit

# The library writes these from NumPy, but reads them only as bytes.
_FLOAT8 = {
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

    def _read(self, path: Path) -> None:
        # Opening checks that the header declares exactly the bytes that the file has.
        with safetensors.safe_open(path, "numpy") as file:
            self._metadata = file.metadata() or {}
            types = {key: file.get_slice(key).get_dtype() for key in file.offset_keys()}
            self._check_size(self._file_size, len(types))
            if "BF16" in types.values():
                named("bfloat16")  # the library asks NumPy for it, which knows it only after this
            for key, code in types.items():
                if code in _PACKED:
                    raise FoldError(f"{key!r} has the packed type {code}: fold before quantizing")
                if code not in _FLOAT8:
                    self.arrays[key] = file.get_tensor(key)
        if len(self.arrays) < len(types):
            for key, raw in safetensors.deserialize(path.read_bytes()):
                if name := _FLOAT8.get(raw["dtype"]):
                    self.arrays[key] = np.frombuffer(raw["data"], named(name)).reshape(raw["shape"])

        # Of tied tensors, the library's save_model stores one and maps the others' names to it.
        self._omitted = {k: v for k, v in self._metadata.items() if k not in types and v in types}
        self.arrays |= {key: self.arrays[stored] for key, stored in self._omitted.items()}
        self.record = self._metadata.get(RECORD)

    def write(self, path: Path, edit: Edit, record: str) -> None:
        for key, stored in self._omitted.items():
            if stored not in edit.removed:
                self.arrays.pop(key)
        self.arrays = edit.apply(self.arrays)
        safetensors.numpy.save_file(self.arrays, path, self._metadata | {RECORD: record})
