"""What torch.save writes, read with weights only. The keys of nested dicts are joined by slashes.

The record is an attribute of the outermost dict, where PyTorch keeps its own `_metadata`: a key
would break strict loading.
"""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict, deque
from pathlib import Path
from typing import Any

from ...._common import require
from ...algebra import Array, FoldError
from .checkpoint import RECORD, Checkpoint
from .edit import Edit

_MAX_DEPTH = 16


class PyTorch(Checkpoint):
    name = "PyTorch"
    suffixes = (".pt", ".pth", ".bin", ".ckpt", ".tar")

    def _read(self, path: Path) -> None:
        self._torch = require("torch", extra="torch", purpose=f"reading {path.suffix} files")
        self._root = self._load(path)
        if not isinstance(self._root, dict):
            raise FoldError(f"it holds a {type(self._root).__name__}, not a state dict")
        self._places = self._find_tensors()
        tensors = {key: owner[name] for key, (owner, name) in self._places.items()}
        self._check_size(sum(tensor.nbytes for tensor in tensors.values()))  # strides may be 0
        self.arrays = {key: self._to_array(tensor) for key, tensor in tensors.items()}
        self.record = getattr(self._root, RECORD, None)

    def _load(self, path: Path) -> Any:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
            self._check_size(sum(member.file_size for member in members), len(members))
            if any(member.filename.endswith("/constants.pkl") for member in members):
                raise FoldError("it is a TorchScript program: save the model's state_dict()")
        try:
            with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
                return self._torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if found := re.search(r"GLOBAL (\S+)", str(error)):
                raise FoldError(
                    f"it holds a pickled {found[1]}, which could run code: save the model's "
                    "state_dict() alone"
                ) from error
            raise ValueError("it is no pickle of plain weights") from error

    def _find_tensors(self) -> dict[str, tuple[dict[str, Any], str]]:
        """Return the dict that holds each dense tensor, and its name there."""
        places: dict[str, tuple[dict[str, Any], str]] = {}
        queue, entries = deque([("", self._root, 0)]), 0
        while queue:
            prefix, owner, depth = queue.popleft()
            entries += len(owner)
            self._check_size(0, entries)
            if depth > _MAX_DEPTH:
                raise FoldError(f"its dicts are nested deeper than the limit of {_MAX_DEPTH}")
            for name, value in owner.items():
                if not isinstance(name, str):
                    continue
                if isinstance(value, dict):
                    queue.append((f"{prefix}{name}/", value, depth + 1))
                elif self._torch.is_tensor(value) and value.layout == self._torch.strided:
                    if prefix + name in places:
                        raise FoldError(f"two tensors have the path {prefix + name!r}")
                    places[prefix + name] = owner, name
        return places

    def write(self, path: Path, edit: Edit, record: str) -> None:
        for key, array in edit.changed.items():
            owner, name = self._places[key]
            owner[name] = self._to_tensor(array, like=owner[name])
        for weight, (key, array) in edit.added.items():
            owner, name = self._places[weight]
            owner[key.removeprefix(weight.removesuffix(name))] = self._to_tensor(array, owner[name])
        for key in edit.removed:
            owner, name = self._places[key]
            owner.pop(name, None)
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
