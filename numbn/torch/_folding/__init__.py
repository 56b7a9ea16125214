"""Folding the norms of a live model, and loading a folded weights file into one."""

from .api import fold, fold_in_place, plan
from .loading import load_folded
from .modules import is_norm

__all__ = ["fold", "fold_in_place", "is_norm", "load_folded", "plan"]
