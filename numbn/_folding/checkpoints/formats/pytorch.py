"""What torch.save writes, read with weights only. The keys of nested dicts are joined by slashes.

The record is an attribute of the outermost dict, where PyTorch keeps its own `_metadata`: a key
would break strict loading.
"""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from contextlib import ExitStack
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from ...._common import require
from ...algebra import Array, FoldError
from .checkpoint import RECORD, Checkpoint
from .edit import Edit
from .source import ties_in_memory
from .tree import Tree


class PyTorch(Checkpoint):
    name = "PyTorch"
    suffixes = (".pt", ".pth", ".bin", ".ckpt", ".tar")

    def _open(self, resources: ExitStack) -> None:
        self._torch = require("torch", extra="torch", purpose=f"reading {self.path.suffix} files")
        self._root = self._unpickle()
        if not isinstance(self._root, dict):
            raise FoldError(f"it holds a {type(self._root).__name__}, not a state dict")
        self._tree = Tree(self._root, self._is_dense_tensor)
        tensors = self._tree.leaves
        self._check_size(sum(tensor.nbytes for tensor in tensors.values()))  # strides may be 0
        self.outlines = {key: self._to_array(tensor) for key, tensor in tensors.items()}
        self.ties = ties_in_memory(self.outlines)
        self.record = getattr(self._root, RECORD, None)

    def _unpickle(self) -> Any:
        members = []
        if zipfile.is_zipfile(self.path):
            with zipfile.ZipFile(self.path) as archive:
                members = archive.infolist()
            self._check_size(sum(member.file_size for member in members), len(members))
            if any(member.filename.endswith("/constants.pkl") for member in members):
                raise FoldError("it is a TorchScript program: save the model's state_dict()")
        # PyTorch would map the bytes of a compressed tensor as if they were its numbers.
        can_map = {member.compress_type for member in members} == {zipfile.ZIP_STORED}
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._torch.load(self.path, "cpu", weights_only=True, mmap=can_map)
        except pickle.UnpicklingError as error:
            if found := re.search(r"GLOBAL (\S+)", str(error)):
                raise FoldError(
                    f"it holds a pickled {found[1]}, which could run code: save the model's "
                    "state_dict() alone"
                ) from error
            if (protocol := _protocol(self.path)) not in (None, "2"):
                raise FoldError(
                    f"it has pickle protocol {protocol}, which PyTorch cannot read safely: save it "
                    "with torch.save's default protocol"
                ) from error
            raise ValueError("it is no pickle of plain weights") from error

    def _is_dense_tensor(self, value: Any) -> bool:
        return self._torch.is_tensor(value) and value.layout == self._torch.strided

    def _load(self, key: str) -> Array:
        return self.outlines[key]  # a view of the mapped file

    def _write(self, path: Path, edit: Edit, record: str) -> None:
        # The dicts are edited in place, which keeps their classes and attributes.
        for entry in edit.entries(self.outlines):
            if entry.make:
                *parents, last = self._tree.route_of(entry)
                tensor = self._to_tensor(entry.make(), like=self._tree.leaves[entry.origin])
                reduce(getitem, parents, self._root)[last] = tensor
        for key in edit.removed:
            *parents, last = self._tree.routes[key]
            reduce(getitem, parents, self._root).pop(last, None)
        root = self._root if isinstance(self._root, OrderedDict) else OrderedDict(self._root)
        setattr(root, RECORD, record)
        with path.open("wb") as stream:
            self._torch.save(root, stream)

    def _to_array(self, tensor: Any) -> Array:
        from ...algebra.tensors import to_array

        return to_array(tensor.int_repr() if tensor.is_quantized else tensor)

    def _to_tensor(self, array: Array, like: Any) -> Any:
        from ...algebra.tensors import to_tensor

        tensor = to_tensor(array, copy=False)
        if isinstance(like, self._torch.nn.Parameter):
            return self._torch.nn.Parameter(tensor, like.requires_grad)
        return tensor


def _protocol(path: Path) -> str | None:
    """Return the protocol of a checkpoint's pickle. From 2 up, its first two bytes tell."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as stream:
            start = stream.read(2)
        return str(start[1]) if re.fullmatch(rb"\x80[\x02-\x09]", start) else None
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as member:
            start = member.read(2)
    return str(start[1]) if start.startswith(pickle.PROTO) else "0 or 1"
