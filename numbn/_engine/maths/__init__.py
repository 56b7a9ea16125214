"""The mathematics of each operation, and the table that tells a back end how to run it."""

from . import family, fusion, operations, reals, sums, synchronized
from .activations import ACTIVATIONS
from .fusion import PLAIN, Fusion, fused
from .operations import REQUIRED, Names, Operation, Role, absent_value, picker
from .reals import Precision, Real, precision_for
from .routines import Reals, Routine, Routines, Stage, routines_of

__all__ = [
    "ACTIVATIONS",
    "PLAIN",
    "REQUIRED",
    "Fusion",
    "Names",
    "Operation",
    "Precision",
    "Real",
    "Reals",
    "Role",
    "Routine",
    "Routines",
    "Stage",
    "absent_value",
    "family",
    "fused",
    "fusion",
    "operations",
    "picker",
    "precision_for",
    "reals",
    "routines_of",
    "sums",
    "synchronized",
]
