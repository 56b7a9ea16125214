"""A neutral view of a graph, the rules that fold its norms, and what an adapter builds on."""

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
from .moves import apply_rules
from .report import Folded, Kept, Report
from .roles import (
    Arithmetic,
    Clamp,
    Concat,
    Identity,
    Layer,
    Norm,
    Rearrange,
    Reshape,
    Role,
    Scaling,
    Transparent,
    along,
)
from .shapes import Shape, from_end, length, refined, with_length
from .training import StoredNorm, TrainingWriter, write_training
from .view import MALFORMED, Graph, Node, Reading, checking
from .writing import write_folded

__all__ = [
    "ARITHMETIC",
    "ELEMENTWISE",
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
    "Reshape",
    "Role",
    "Scaling",
    "Shape",
    "StoredNorm",
    "TrainingWriter",
    "Transparent",
    "along",
    "apply_rules",
    "cast",
    "checking",
    "count",
    "elementwise",
    "from_end",
    "length",
    "refined",
    "stored",
    "with_length",
    "write_folded",
    "write_training",
    "writing",
]
