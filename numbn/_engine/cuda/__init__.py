"""The CUDA back end. Nothing imports it until an array or a layer is on a GPU.

On the host: `launcher` runs a piece of work by a `schedule` of launches, whose grids come from
`tiling`, and whose kernels `verification` has tried once. `driver` talks to CUDA.
On the device: `reduce`, `solve`, `apply` and `copying` are the kernels, and the rest their parts.
"""

from . import _import_numba_cuda, driver  # noqa: F401 (the first must come first)
from .launcher import Launcher, Place, rearrange

__all__ = ["Launcher", "Place", "driver", "rearrange"]
