"""Folding the norms of a live model, and loading a folded weights file into one."""

from .api import fold
from .loading import load_folded

__all__ = ["fold", "load_folded"]
