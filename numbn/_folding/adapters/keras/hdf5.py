"""An HDF5 file as a tree of plain objects, whose arrays stay on disk until they are needed."""

import io
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import h5py

from ... import hdf5
from ...algebra import Array
from ...untrusted import check_declared_size
from . import limits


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
    groups, declared = {"": Group(_attributes(file))}, 0
    for path, item in hdf5.walk(file, limits.DEPTH):
        parent, _, name = path.rpartition("/")
        if isinstance(item, h5py.Group):
            groups[parent].members[name] = groups[path] = Group(_attributes(item))
        else:
            groups[parent].members[name] = Dataset(file, path, item.shape)
            declared += math.prod(item.shape) * item.dtype.itemsize
            check_declared_size(declared, file_size)
    return groups[""]


def _attributes(source: h5py.Group) -> dict[str, Any]:
    return {name: _attribute(source, name) for name in source.attrs}


def _attribute(source: h5py.Group, name: str) -> Any:
    """Read an attribute. Text stored as bytes stays bytes, as Keras up to 2.4 needs that."""
    value = source.attrs[name]
    if not isinstance(value, str):
        return value
    is_ascii = h5py.check_string_dtype(source.attrs.get_id(name).dtype).encoding == "ascii"
    return value.encode(errors="surrogateescape") if is_ascii else value


def text(attribute: str | bytes) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def load(weight: Weight) -> Array:
    return hdf5.load(weight.file[weight.path]) if isinstance(weight, Dataset) else weight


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
        elif member.dtype.name == hdf5.BFLOAT16:
            target.create_dataset(name, data=member.view("V2")).attrs["dtype"] = hdf5.BFLOAT16
        else:
            target[name] = member
