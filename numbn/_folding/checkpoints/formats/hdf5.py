"""HDF5, as nnabla, Chainer and Keras 3 write it. The record is an attribute of the root.

The output is the input's bytes, edited in memory. That keeps every attribute and filter, and
HDF5, which does not recover from a full disk, never writes to one.
"""

import io
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from ...._common import require
from ...algebra import Array, FoldError
from .checkpoint import RECORD, Checkpoint
from .edit import Edit
from .source import MAX_DEPTH, outline

_LOSSLESS_FILTERS = {1, 2, 3, 4, 32000}  # deflate, shuffle, Fletcher-32, szip and LZF


class Hdf5(Checkpoint):
    name = "HDF5"
    suffixes = (".h5", ".hdf5")
    loads_copies = True

    def _open(self, resources: ExitStack) -> None:
        self._h5py = require("h5py", extra="h5", purpose="reading .h5 files")
        stream = resources.enter_context(self.path.open("rb"))  # given a path, HDF5 locks it
        file = self._file = resources.enter_context(self._h5py.File(stream, "r"))
        if "model_config" in file.attrs:
            raise FoldError("this is a whole Keras model, which `numbn fold` takes with no plan")
        if "layer_names" in file.attrs or "model_weights" in list(file):
            raise FoldError("this is Keras 2's layout: save it as .weights.h5 with Keras 3")
        datasets = self._datasets(file)
        self._check_size(sum(dataset.nbytes for dataset in datasets.values()), len(datasets))
        first_links: dict[Any, str] = {}
        for key, dataset in datasets.items():
            self.outlines[key] = outline(dataset.shape)
            if (first := first_links.setdefault(dataset.id, key)) != key:
                self.ties[key], self.ties[first] = first, key
        indices = (dataset.attrs.get("index", -1) for dataset in datasets.values())
        self._last_index = max((i for i in indices if isinstance(i, np.integer)), default=-1)
        if RECORD in file.attrs:
            self.record = str(file.attrs[RECORD])

    def _datasets(self, file: Any) -> dict[str, Any]:
        """Return the datasets of numbers, and note the labels."""
        from ...hdf5 import walk

        datasets = {}
        for name, item in walk(file, MAX_DEPTH):
            path, _, last = name.rpartition("/")
            if isinstance(item, self._h5py.Dataset):
                if item.shape is not None and not item.dtype.hasobject:
                    datasets[name] = item
            elif last == "vars":  # early Keras 3 stores no names
                label = item.attrs.get("name")
                self.labels[path] = label if isinstance(label, str) else path.split("/")[-1]
        return datasets

    def _load(self, key: str) -> Array:
        from ...hdf5 import load

        return load(self._file[key])

    def _write(self, path: Path, edit: Edit, record: str) -> None:
        image = io.BytesIO(self.path.read_bytes())
        with self._h5py.File(image, "r+") as file:
            for key, make in edit.changed.items():
                self._overwrite(file, key, make().view(file[key].dtype))
            for number, bias in enumerate(edit.added.values(), start=1):
                key, weight = bias.key, bias.origin
                file[key] = bias.array(self.load).view(file[weight].dtype)
                file[key].attrs.update(file[weight].attrs)  # nnabla's need_grad, Keras's dtype
                if "index" in file[key].attrs:  # nnabla's order of creation
                    file[key].attrs["index"] = self._last_index + number
            for key in edit.removed:
                _remove(file, key)
            for old, new in edit.moved.items():
                file.move(old, new)
            file.attrs[RECORD] = record
        # `write_bytes` makes a view of its own, which a failed write's traceback would keep alive.
        with image.getbuffer() as data, path.open("wb") as stream:
            stream.write(data)

    def _overwrite(self, file: Any, key: str, array: Array) -> None:
        """Keep the dataset's filters and type, unless they might round the new numbers."""
        dataset = file[key]
        settings = dataset.id.get_create_plist()
        filters = {settings.get_filter(index)[0] for index in range(settings.get_nfilters())}
        is_usual_type = dataset.id.get_type() == self._h5py.h5t.py_create(array.dtype)
        if is_usual_type and filters <= _LOSSLESS_FILTERS:
            dataset[...] = array
        else:
            del file[key]
            file[key] = array
            file[key].attrs.update(dataset.attrs)


def _remove(file: Any, key: str) -> None:
    """Delete a dataset, and the groups that this leaves empty."""
    del file[key]
    while (key := key.rpartition("/")[0]) and not len(file[key]):
        del file[key]
