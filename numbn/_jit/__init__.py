"""The public functions inside `@njit` code. Importing this teaches Numba about them.

functions   An overload of each function, which names its operation and its arguments.
calls       What `_engine/calls.py` does, in compiled code: check, arrange, allocate and launch.
layouts     Where an array's elements must lie for the kernel, and copies for those that do not.
results     Numba's types for Stats, Moments and the gradients.
"""

from numba.core.registry import cpu_target

from . import functions, results

__all__ = ["functions", "results"]

# numbn imports its names on first use, which may be while Numba is already typing a function.
cpu_target.typing_context.refresh()
