"""The algebra of folding one norm into one weight, in any layout. `tensors` needs PyTorch."""

from .arrays import into_next, into_previous, scale_into_next
from .cancellation import check_cancellation_alone
from .channels import FLATTEN_ORDERS
from .errors import FoldError, ShiftError, about
from .floats import Array, as_floats, rounded
from .geometry import Padding, PerAxis, check_same_taps_everywhere
from .layout import KINDS, Layout
from .scale_shift import ScaleShift

__all__ = [
    "FLATTEN_ORDERS",
    "KINDS",
    "Array",
    "FoldError",
    "Layout",
    "Padding",
    "PerAxis",
    "ScaleShift",
    "ShiftError",
    "about",
    "as_floats",
    "check_cancellation_alone",
    "check_same_taps_everywhere",
    "into_next",
    "into_previous",
    "rounded",
    "scale_into_next",
    "tensors",
]
