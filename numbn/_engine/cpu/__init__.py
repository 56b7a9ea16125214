"""The CPU back end."""

from . import ndarrays
from .launcher import Launcher
from .tiling import PAGE

__all__ = ["PAGE", "Launcher", "ndarrays"]
