"""Running an operation on arrays of any library and device.

maths    The formulas, and the table of operations. Plain Python.
plan     From a call's arrays to `work`: checked and decided once for each shape.
arrays   What the plan needs of NumPy, PyTorch, CuPy and Numba's device arrays.
cpu      The loops that do some work, and the threads that share it.
cuda     The same for a GPU.
"""

from . import checks, passes
from .plan import Named, Plan, plan_for, plan_in, run

__all__ = ["Named", "Plan", "arrays", "checks", "maths", "passes", "plan_for", "plan_in", "run"]
