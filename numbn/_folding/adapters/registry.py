"""The graph formats."""

import importlib
from types import ModuleType
from typing import NamedTuple


class Format(NamedTuple):
    adapter: str  # its package here
    suffix: str
    message: str  # by name, since TensorFlow and TensorBoard each have a GraphDef class
    package: str  # what reads its files
    extra: str  # of numbn, which brings that package

    def load(self, module: str = "") -> ModuleType:
        """The adapter, or one of its modules."""
        return importlib.import_module(f".{self.adapter}.{module}".rstrip("."), __package__)


ONNX = ".onnx"
FORMATS = {
    format.suffix: format
    for format in (
        Format("onnx", ONNX, "ModelProto", "onnx", "onnx"),
        Format("graphdef", ".pb", "GraphDef", "tensorboard", "tensorflow"),
    )
}
