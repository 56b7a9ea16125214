"""What the kernels are made of, on a GPU or in Numba's simulator.

`intrinsics` and `hardware` hold all that is particular to numba-cuda. `simulated` has a Python twin
of each of their functions, so the simulator runs the very kernels that a GPU does.
"""

from typing import TYPE_CHECKING

from numba import cuda

if TYPE_CHECKING or not cuda.config.ENABLE_CUDASIM:
    from . import hardware as driver
    from . import intrinsics as gpu
else:
    from . import simulated as driver
    from . import simulated as gpu

__all__ = ["driver", "gpu"]
