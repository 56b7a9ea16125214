"""The graph formats."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ..._common import require


class Format(NamedTuple):
    adapter: str  # its package here
    suffix: str
    # The protobuf class of a model in memory, if there is one. It goes by name, since TensorFlow
    # and TensorBoard each have a GraphDef class.
    message: str
    package: str  # what reads its files
    extra: str  # of numbn, which brings that package

    def load(self) -> ModuleType:
        """Import the adapter. It has `fold`, and `to_training` if it takes a message."""
        return importlib.import_module(f".{self.adapter}", __package__)

    def files(self) -> ModuleType:
        """Import the adapter's module with `load` and `save`, or say which extra it needs."""
        require(self.package, extra=self.extra, purpose=f"reading {self.suffix} files")
        return importlib.import_module(f".{self.adapter}.files", __package__)


ONNX = ".onnx"
FORMATS = {
    format.suffix: format
    for format in (
        Format("onnx", ONNX, "ModelProto", "onnx", "onnx"),
        Format("graphdef", ".pb", "GraphDef", "tensorboard", "tensorflow"),
        *(Format("keras", suffix, "", "h5py", "h5") for suffix in (".keras", ".h5", ".hdf5")),
    )
}


def holds_graph(path: Path) -> bool:
    """Say whether a file holds a whole model, where its suffix could also mean weights alone."""
    return FORMATS[path.suffix.lower()].files().holds_model(path)
