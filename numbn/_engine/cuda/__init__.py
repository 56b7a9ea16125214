"""The CUDA back end. Nothing imports it until an array or a layer is on a GPU."""

from . import _import_numba_cuda  # noqa: F401
from .launcher import Launcher, Place
from .primitives import driver
from .rearrange import rearrange

__all__ = ["Launcher", "Place", "driver", "rearrange"]
