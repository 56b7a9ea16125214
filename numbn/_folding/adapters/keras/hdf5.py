"""An HDF5 file as a tree of plain objects, whose arrays stay on disk until they are needed."""

import io
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from ...._common import named
from ...algebra import Array, FoldError
from . import limits

_BFLOAT16 = "bfloat16"  # HDF5 has none. Keras stores two opaque bytes, and this in an attribute


class Dataset(NamedTuple):
    file: h5py.File
    path: str
    shape: tuple[int, ...]


Weight: TypeAlias = Dataset | Array


@dataclass(slots=True)
class Group:
    attributes: dict[str, Any] = field(default_factory=dict)
    members: dict[str, "Group | Weight"] = field(default_factory=dict)

    def find(self, path: str) -> "Group | Weight | None":
        found: Group | Weight | None = self
        for name in filter(None, path.split("/")):
            found = found.members.get(name) if isinstance(found, Group) else None
        return found

    def weight(self, path: str) -> Weight | None:
        return None if isinstance(found := self.find(path), Group) else found

    def group(self, path: str) -> "Group":
        """Return the group at `path`. One that is missing counts as empty."""
        return found if isinstance(found := self.find(path), Group) else Group()


def read(file: h5py.File, file_size: int) -> Group:
    """Read all but the arrays. Refuse what points elsewhere, or declares too much."""
    root, declared, seen = Group(), 0, set()
    pending = [("", root, 0)]
    while pending:
        path, group, depth = pending.pop()
        source = file[path or "/"]
        if depth > limits.DEPTH:
            raise limits.too_deep("weights are")
        if (address := h5py.h5o.get_info(source.id).addr) in seen:
            raise FoldError(f"{path!r} is a second name for a group, which Keras never writes")
        seen.add(address)
        group.attributes = {name: _attribute(source, name) for name in source.attrs}
        for name in source:
            inner = f"{path}/{name}"
            if not isinstance(source.get(name, getlink=True), h5py.HardLink):
                raise FoldError(f"{inner!r} is a link, which is never followed")
            if isinstance(item := source[name], h5py.Group):
                group.members[name] = member = Group()
                pending.append((inner, member, depth + 1))
            elif item.external or item.is_virtual:
                raise FoldError(f"{inner!r} keeps its data in another file, which is never read")
            else:
                group.members[name] = Dataset(file, inner, item.shape)
                declared += math.prod(item.shape) * item.dtype.itemsize
                limits.check_declared(declared, file_size)
    return root


def _attribute(source: h5py.Group, name: str) -> Any:
    """Text goes back as bytes if it was stored so: Keras up to 2.4 reads nothing else."""
    value = source.attrs[name]
    if not isinstance(value, str):
        return value
    is_ascii = h5py.check_string_dtype(source.attrs.get_id(name).dtype).encoding == "ascii"
    return value.encode(errors="surrogateescape") if is_ascii else value


def text(attribute: str | bytes) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def load(weight: Weight) -> Array:
    if not isinstance(weight, Dataset):
        return weight
    dataset = weight.file[weight.path]
    array = np.asarray(dataset[()])
    is_bfloat16 = array.dtype == "V2" and dataset.attrs.get("dtype") == _BFLOAT16
    return array.view(named(_BFLOAT16)) if is_bfloat16 else array


def image(root: Group) -> bytes:
    """Return the bytes of a file. They are made in memory, as HDF5 cannot survive a full disk."""
    with h5py.File(stream := io.BytesIO(), "w") as file:
        _write(root, file)
    return stream.getvalue()


def _write(group: Group, target: h5py.Group) -> None:
    target.attrs.update(group.attributes)
    for name, member in group.members.items():
        if isinstance(member, Group):
            _write(member, target.require_group(name))
        elif isinstance(member, Dataset):
            target.copy(member.file[member.path], target, name)
        elif member.dtype.name == _BFLOAT16:
            target.create_dataset(name, data=member.view("V2")).attrs["dtype"] = _BFLOAT16
        else:
            target[name] = member
