"""How the functions of the CPU kernels are compiled."""

import functools
from typing import Any

import numba

from ..caching import cached, require_jit

# The options leave out work that these functions have no use for, and so shorten a first call.
_LEAN = {"error_model": "numpy", "no_rewrites": True, "no_cfunc_wrapper": True}

# For the function that Python calls.
entry = numba.njit(nogil=True, **_LEAN)

# For the others. They make no arrays, so they need not count references to those they pass on.
njit = numba.njit(no_cpython_wrapper=True, _nrt=False, **_LEAN)

# For helpers of one line, which Numba would otherwise compile again for each constant argument.
inlined = numba.njit(inline="always", **_LEAN)


@functools.cache
def compiled(function: Any, *arguments: Any) -> Any:
    """Numba's result of compiling an `@njit` function for these types, by way of the disk cache."""
    require_jit()
    jit, variant = functools.partial(numba.jit, [arguments]), (arguments, numba.config.BOUNDSCHECK)
    return cached(jit, function.py_func, variant, **function.targetoptions).overloads[arguments]
