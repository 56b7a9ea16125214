"""HDF5, as nnabla, Chainer and Keras 3 write it. The record is an attribute of the root.

The output is the input's bytes, edited in memory. That keeps every attribute and filter, and
HDF5, which does not recover from a full disk, never writes to one.
"""

import io
from pathlib import Path
from typing import Any

import numpy as np

from ...._common import named, require
from ...algebra import Array, FoldError
from .checkpoint import RECORD, Checkpoint
from .edit import Edit


class Hdf5(Checkpoint):
    name = "HDF5"
    suffixes = (".h5", ".hdf5")

    def _read(self, path: Path) -> None:
        self._h5py = require("h5py", extra="h5", purpose="reading .h5 files")
        self._image = io.BytesIO(path.read_bytes())
        with self._h5py.File(self._image, "r") as file:
            if "layer_names" in file.attrs or "model_weights" in list(file):
                raise FoldError("this is Keras 2's layout: save it as .weights.h5 with Keras 3")
            datasets = self._datasets(file)
            self._check_size(sum(dataset.nbytes for dataset in datasets.values()), len(datasets))
            loaded: dict[Any, Array] = {}  # by object, so that two links share one array
            for key, dataset in datasets.items():
                if dataset.id not in loaded:
                    loaded[dataset.id] = _load(dataset)
                self.arrays[key] = loaded[dataset.id]
            indices = (dataset.attrs.get("index", -1) for dataset in datasets.values())
            self._last_index = max((i for i in indices if isinstance(i, np.integer)), default=-1)
            if RECORD in file.attrs:
                self.record = str(file.attrs[RECORD])

    def _datasets(self, file: Any) -> dict[str, Any]:
        """Return the datasets of numbers, note the labels, and refuse what points elsewhere."""
        links: dict[str, Any] = {}
        file.visititems_links(links.__setitem__)
        for name, link in links.items():
            if isinstance(link, self._h5py.ExternalLink):
                raise FoldError(f"{name!r} is a link to another file, which is never followed")

        datasets, groups = {}, {file.id: "/"}
        for name in links:
            item = file[name]
            if isinstance(item, self._h5py.Group):
                if (first := groups.setdefault(item.id, name)) != name:
                    raise FoldError(f"{name!r} is tied to {first!r}: they are one group")
                if name.endswith("/vars") and isinstance(label := item.attrs.get("name"), str):
                    self.labels[name.removesuffix("/vars")] = label
            elif isinstance(item, self._h5py.Dataset):
                if item.external or item.is_virtual:
                    raise FoldError(f"{name!r} keeps its data in another file, which is never read")
                if item.shape is not None and not item.dtype.hasobject:
                    datasets[name] = item
        return datasets

    def write(self, path: Path, edit: Edit, record: str) -> None:
        with self._h5py.File(self._image, "r+") as file:
            for key, array in edit.changed.items():
                file[key][...] = array.view(file[key].dtype)
            for number, (weight, (key, array)) in enumerate(edit.added.items(), start=1):
                file[key] = array.view(file[weight].dtype)
                file[key].attrs.update(file[weight].attrs)  # nnabla's need_grad, Keras's dtype
                if "index" in file[key].attrs:  # nnabla's order of creation
                    file[key].attrs["index"] = self._last_index + number
            for key in edit.removed:
                _remove(file, key)
            for old, new in edit.moved.items():
                file.move(old, new)
            file.attrs[RECORD] = record
        # `write_bytes` makes a view of its own, which a failed write's traceback would keep alive.
        with self._image.getbuffer() as data, path.open("wb") as stream:
            stream.write(data)


def _load(dataset: Any) -> Array:
    array = np.asarray(dataset[()])
    # HDF5 has no bfloat16. Keras stores two opaque bytes, and names the type in an attribute.
    if array.dtype == "V2" and dataset.attrs.get("dtype") == "bfloat16":
        return array.view(named("bfloat16"))
    return array


def _remove(file: Any, key: str) -> None:
    """Delete a dataset, and the groups that this leaves empty."""
    del file[key]
    while (key := key.rpartition("/")[0]) and not len(file[key]):
        del file[key]
