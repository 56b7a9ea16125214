"""Fold the batch norms of ONNX and TensorFlow graphs, or turn them back to training."""

from ._api import fold, recalibrate, to_training
from ._report import Report

__all__ = ["Report", "fold", "recalibrate", "to_training"]
