"""What the kernels are made of, on a GPU or in Numba's simulator.

`intrinsics` and `hardware` hold all that is particular to numba-cuda. `simulated` has a Python twin
of each of their functions, so the simulator runs the very kernels that a GPU does.
"""

from typing import TYPE_CHECKING

from numba import cuda
from numba.extending import register_jitable

if TYPE_CHECKING or not cuda.config.ENABLE_CUDASIM:
    from . import hardware as driver
    from . import intrinsics as gpu
else:
    from . import simulated as driver
    from . import simulated as gpu

__all__ = ["device_function", "driver", "gpu"]

# A part of a kernel, which the simulator runs as the Python that it is.
device_function = register_jitable(forceinline=True, error_model="numpy")
