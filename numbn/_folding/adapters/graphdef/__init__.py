"""The GraphDef adapter. It works on the message alone, and does not import TensorFlow."""

from .norms import stored_norms
from .read import read
from .write import Writer

__all__ = ["Writer", "files", "read", "stored_norms"]
