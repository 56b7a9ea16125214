"""The CPU back end."""

from .launcher import Launcher

__all__ = ["Launcher"]
