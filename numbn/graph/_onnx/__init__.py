"""The ONNX adapter."""

from .read import read, stored_norms
from .recalibration import recalibrate
from .write import Writer

__all__ = ["Writer", "read", "recalibrate", "stored_norms"]
