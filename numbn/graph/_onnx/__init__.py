"""The ONNX adapter."""

from .norms import stored_norms
from .read import read
from .recalibration import recalibrate
from .write import Writer

__all__ = ["Writer", "read", "recalibrate", "stored_norms"]
