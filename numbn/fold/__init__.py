"""Fold batch norms into the weights of the layers beside them: exactly, or not at all."""

from .._common import formerly_in as _formerly_in
from .._folding.algebra import (
    FoldError,
    Layout,
    ScaleShift,
    into_next,
    into_previous,
    scale_into_next,
)
from .._folding.algebra import ShiftError as _ShiftError
from .._folding.checkpoints import FoldedPair as _FoldedPair
from .._folding.checkpoints import Report, file, suggest, weights

__all__ = [
    "FoldError",
    "Layout",
    "Report",
    "ScaleShift",
    "file",
    "into_next",
    "into_previous",
    "scale_into_next",
    "suggest",
    "weights",
]

_formerly_in("numbn.fold._errors", FoldError, _ShiftError)
_formerly_in("numbn.fold._layout", Layout)
_formerly_in("numbn.fold._report", Report, _FoldedPair)
_formerly_in("numbn.fold._scale_shift", ScaleShift)
