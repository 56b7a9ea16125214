"""The CPU back end."""

from . import ndarrays
from .launcher import Launcher

__all__ = ["Launcher", "ndarrays"]
