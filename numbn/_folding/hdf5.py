"""Reading HDF5 files, for weights files and for whole Keras models. Importing this needs h5py."""

from collections.abc import Iterator

import h5py
import numpy as np

from .._common import named
from .algebra import Array, FoldError

BFLOAT16 = "bfloat16"  # HDF5 has none. Keras stores two opaque bytes, and this in an attribute


def walk(file: h5py.File, max_depth: int) -> Iterator[tuple[str, h5py.Group | h5py.Dataset]]:
    """Yield the path and the object of each group and dataset, a group before its members.

    This refuses whatever points into another file, and a group that has two names. Soft links come
    last, since one could lead through a link to another file that has not been found yet.
    """
    first_names = {_address(file): "/"}
    soft_links = []

    def checked(path: str, item: h5py.HLObject) -> Iterator[tuple[str, h5py.HLObject]]:
        if isinstance(item, h5py.Group):
            if (first := first_names.setdefault(_address(item), path)) != path:
                raise FoldError(f"{path!r} is tied to {first!r}: they are one group")
            yield path, item
        elif isinstance(item, h5py.Dataset):
            if item.external or item.is_virtual:
                raise FoldError(f"{path!r} keeps its data in another file, which is never read")
            yield path, item

    def members(group: h5py.Group, prefix: str, depth: int) -> Iterator[tuple[str, h5py.HLObject]]:
        if depth > max_depth:
            raise FoldError(f"its groups are nested deeper than the limit of {max_depth} levels")
        for name in group:
            path, link = prefix + name, group.get(name, getlink=True)
            if isinstance(link, h5py.SoftLink):
                soft_links.append(path)
            elif not isinstance(link, h5py.HardLink):
                raise FoldError(f"{path!r} is a link to another file, which is never followed")
            else:
                yield from checked(path, item := group[name])
                if isinstance(item, h5py.Group):
                    yield from members(item, f"{path}/", depth + 1)

    yield from members(file, "", 0)
    for path in soft_links:
        yield from checked(path, file[path])


def load(dataset: h5py.Dataset) -> Array:
    array = np.asarray(dataset[()])
    is_bfloat16 = array.dtype == "V2" and dataset.attrs.get("dtype") == BFLOAT16
    return array.view(named(BFLOAT16)) if is_bfloat16 else array


def _address(group: h5py.Group) -> int:
    return h5py.h5o.get_info(group.id).addr
