"""The graph formats."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ..._common import require


class Format(NamedTuple):
    adapter: str  # its package here
    suffix: str
    message: str  # by name, since TensorFlow and TensorBoard each have a GraphDef class; or empty
    package: str  # what reads its files
    extra: str  # of numbn, which brings that package

    def load(self, module: str = "") -> ModuleType:
        """Import the adapter, or one of its modules."""
        return importlib.import_module(f".{self.adapter}.{module}".rstrip("."), __package__)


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
    format = FORMATS[path.suffix.lower()]
    require(format.package, extra=format.extra, purpose=f"reading {path.suffix} files")
    return format.load("files").holds_model(path)
