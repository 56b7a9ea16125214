"""Fold the batch norms of ONNX and TensorFlow graphs, or turn them back to training."""

from ._api import fold, recalibrate, to_training
from ._report import Folded, Kept, Report

__all__ = ["Folded", "Kept", "Report", "fold", "recalibrate", "to_training"]
