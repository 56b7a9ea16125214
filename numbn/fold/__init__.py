"""Fold batch norms into the weights of the layers beside them: exactly, or not at all."""

from ._arrays import into_next, into_previous, scale_into_next
from ._errors import FoldError
from ._file import file
from ._layout import Layout
from ._report import Report
from ._scale_shift import ScaleShift
from ._suggest import suggest
from ._weights import weights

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
