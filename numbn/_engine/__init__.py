"""Running an operation on arrays of any library and device.

maths    The formulas, and the table of operations. Plain Python.
calls    One call: it checks the arguments, views them, allocates the results and launches.
arrays   What a call needs of NumPy, PyTorch, CuPy and Numba's device arrays.
cpu      The `@njit` kernel, and the threads that share its work.
cuda     The kernels for a GPU.
"""

from . import checks, passes
from .calls import Named, run, run_and_view

__all__ = [
    "Named",
    "arrays",
    "checks",
    "cpu",
    "gpu_support",
    "maths",
    "passes",
    "run",
    "run_and_view",
    "view",
]
