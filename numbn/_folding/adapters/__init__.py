"""Graph formats, in memory and in files. Each is a package here, and a row of `registry`."""

from .api import fold, recalibrate, to_training
from .files import GraphFile, Outcome, fold_file
from .registry import FORMATS, ONNX, holds_graph

__all__ = [
    "FORMATS",
    "ONNX",
    "GraphFile",
    "Outcome",
    "fold",
    "fold_file",
    "holds_graph",
    "onnx",
    "recalibrate",
    "to_training",
]
