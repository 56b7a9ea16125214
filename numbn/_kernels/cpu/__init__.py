"""The CPU back end."""

from .job import NUMPY_DATA
from .launcher import Launcher

__all__ = ["NUMPY_DATA", "Launcher"]
