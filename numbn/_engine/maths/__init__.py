"""The mathematics of each operation, and the table that tells a back end how to run it."""

from .formulas import Real, Reals, Rounding, Settings, Solution, average, formula, where
from .operations import (
    BACKWARD,
    FIXED_BACKWARD,
    FIXED_FORWARD,
    FORWARD,
    Map,
    Operation,
    Reduction,
    Work,
    absent_value,
)

__all__ = [
    "BACKWARD",
    "FIXED_BACKWARD",
    "FIXED_FORWARD",
    "FORWARD",
    "Map",
    "Operation",
    "Real",
    "Reals",
    "Reduction",
    "Rounding",
    "Settings",
    "Solution",
    "Work",
    "absent_value",
    "average",
    "formula",
    "formulas",
    "operations",
    "synchronized",
    "where",
]
