"""The CPU back end."""

from . import ndarrays
from .launcher import Launcher
from .rearrange import rearrange
from .tiling import PAGE

__all__ = ["PAGE", "Launcher", "ndarrays", "rearrange"]
