"""Importing this makes sure that `numba.cuda` is NVIDIA's package, and that it can compile."""

import importlib

import numpy as np

from ..._common import require

require("numba_cuda", extra="cuda", purpose="working on a GPU")
if importlib.import_module("numba.cuda").config.ENABLE_CUDASIM:
    raise ImportError("numbn's kernels cannot run in Numba's simulator: unset NUMBA_ENABLE_CUDASIM")

# numba-cuda overloads np.row_stack, which NumPy 2.5 dropped. The name is lent for that import only.
if not hasattr(np, "row_stack"):
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]
