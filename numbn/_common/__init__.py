"""What every package needs: the float types, optional packages, and safe writing of files."""

from .files import atomic_write, check_output
from .float_types import finfo, is_float, named
from .moved import formerly_in
from .optional import require

__all__ = [
    "atomic_write",
    "check_output",
    "finfo",
    "float_types",
    "formerly_in",
    "is_float",
    "named",
    "require",
]
