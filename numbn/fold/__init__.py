"""Fold batch norms into the weights of the layers beside them: exactly, or not at all."""

from ._arrays import into_next, into_previous, scale_into_next
from ._errors import FoldError
from ._layout import Layout
from ._scale_shift import ScaleShift

__all__ = ["FoldError", "Layout", "ScaleShift", "into_next", "into_previous", "scale_into_next"]
