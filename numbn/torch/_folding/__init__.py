"""Folding the norms of a live model, and loading a folded weights file into one."""

from .api import fold, fold_in_place, plan
from .loading import load_folded

__all__ = ["fold", "fold_in_place", "load_folded", "plan"]
