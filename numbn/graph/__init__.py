"""Fold the batch norms of ONNX and TensorFlow graphs, or turn them back to training."""

from .._common import formerly_in as _formerly_in
from .._folding.adapters import fold, recalibrate, to_training
from .._folding.rules import Folded as _Folded
from .._folding.rules import Kept as _Kept
from .._folding.rules import Report

__all__ = ["Report", "fold", "recalibrate", "to_training"]

_formerly_in("numbn.graph._report", Report, _Folded, _Kept)
