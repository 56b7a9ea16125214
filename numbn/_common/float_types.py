"""The four float types, told apart by name.

Bfloat16 comes from `ml_dtypes`, which can take a second to import. So only code that already has
such data in hand imports it.
"""

from typing import Any

import numpy as np

NAMES = ("float16", "bfloat16", "float32", "float64")
LISTED = "float16, bfloat16, float32 or float64"


def is_float(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.name in NAMES


def named(name: str) -> np.dtype[Any]:
    """NumPy's type of this name, or that of `ml_dtypes`."""
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def finfo(dtype: np.dtype[Any]) -> Any:
    if dtype.name != "bfloat16":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)
