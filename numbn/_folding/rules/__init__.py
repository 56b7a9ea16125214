"""A graph that is independent of any format, and the rules that fold its norms.

An adapter reads its format into this *neutral view*, gives each node a role, and writes it back.
A *scaling* is any node that computes scale·x + shift, be it a batch norm or a product or a sum with
a constant. `paths` finds the layers that can take one, and `moves` folds it into them.
"""

from .constants import (
    ARITHMETIC,
    IDENTITY,
    Constants,
    Recipe,
    cast,
    count,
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
from .training import Estimate, StoredNorm, TrainingWriter, check_all_in_reach, write_training
from .view import FOLDED, MALFORMED, Graph, Node, Reading, Value, checking
from .writing import write_folded

__all__ = [
    "ARITHMETIC",
    "FOLDED",
    "IDENTITY",
    "MALFORMED",
    "Arithmetic",
    "Clamp",
    "Concat",
    "Constants",
    "Estimate",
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
