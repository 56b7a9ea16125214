"""A graph that is independent of any format, and the rules that fold its norms.

An adapter reads its format into this *neutral view*, gives each node a role, and writes it back.
"""

from .constants import (
    ARITHMETIC,
    ELEMENTWISE,
    IDENTITY,
    Constants,
    Recipe,
    cast,
    count,
    elementwise,
    stored,
)
from .moves import apply_rules, merge_neighbours
from .paths import input_statistics
from .report import Folded, Kept, Report
from .roles import (
    Arithmetic,
    Clamp,
    Concat,
    Identity,
    Layer,
    Norm,
    Rearrange,
    Resample,
    Reshape,
    Role,
    Scaling,
    Sum,
    Transparent,
    along,
)
from .shapes import Shape, broadcast, from_end, length, refined, with_length
from .training import StoredNorm, TrainingWriter, check_all_in_reach, write_training
from .view import FOLDED, MALFORMED, Graph, Node, Reading, Value, checking
from .writing import write_folded

__all__ = [
    "ARITHMETIC",
    "ELEMENTWISE",
    "FOLDED",
    "IDENTITY",
    "MALFORMED",
    "Arithmetic",
    "Clamp",
    "Concat",
    "Constants",
    "Folded",
    "Graph",
    "Identity",
    "Kept",
    "Layer",
    "Node",
    "Norm",
    "Reading",
    "Rearrange",
    "Recipe",
    "Report",
    "Resample",
    "Reshape",
    "Role",
    "Scaling",
    "Shape",
    "StoredNorm",
    "Sum",
    "TrainingWriter",
    "Transparent",
    "Value",
    "along",
    "apply_rules",
    "broadcast",
    "cast",
    "check_all_in_reach",
    "checking",
    "count",
    "elementwise",
    "from_end",
    "input_statistics",
    "length",
    "merge_neighbours",
    "refined",
    "stored",
    "with_length",
    "write_folded",
    "write_training",
    "writing",
]
