"""The ONNX adapter."""

from .norms import stored_norms
from .read import read
from .recalibration import recalibrate
from .write import Writer

__all__ = ["Writer", "files", "read", "recalibrate", "runtime", "samples", "stored_norms"]
