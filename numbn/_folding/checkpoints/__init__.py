"""Folding named arrays and weights files, by a plan that pairs their layers and norms."""

from .files import file, fold_file, read_folded
from .mappings import weights
from .plan import MISSING, VERSION, PlanLike, is_eps, tidied
from .report import FoldedPair, Report, to_json
from .suggestions import suggest

__all__ = [
    "MISSING",
    "VERSION",
    "FoldedPair",
    "PlanLike",
    "Report",
    "file",
    "fold_file",
    "formats",
    "is_eps",
    "naming",
    "read_folded",
    "suggest",
    "tidied",
    "to_json",
    "weights",
]
