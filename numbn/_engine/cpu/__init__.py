"""The CPU kernels. Start reading at `kernel.py`."""

from .checksum import checksum
from .launch import launch
from .linking import launcher
from .memory import PAGE

__all__ = ["PAGE", "checksum", "launch", "launcher"]
