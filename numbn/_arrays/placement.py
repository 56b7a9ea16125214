"""Where a layer keeps its arrays, and how their values get there and back."""

import re

import numpy as np

from . import adopt
from .gpu import Gpu
from .library import Array


def on_device(device: str, values: np.ndarray) -> Array:
    if not (found := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(device))):
        raise ValueError(f"device must be 'cpu', 'cuda' or one such as 'cuda:1', not {device!r}")
    if found[0] == "cpu":
        return values

    from .._kernels.cuda import driver
    from . import numba

    index = int(found[1]) if found[1] else driver.current_device()
    if index >= (count := driver.device_count()):
        raise ValueError(f"device is {device!r}, but the last GPU here is 'cuda:{count - 1}'")
    return numba.upload(index, values)


def to_numpy(name: str, array: Array) -> np.ndarray:
    """Always a copy. The user may have replaced the layer's array with one of another library."""
    library, (array,) = adopt([name], [array], 0)
    if not isinstance(library, Gpu):
        return np.array(array)
    from . import numba

    return numba.download(library, array)


def assign(name: str, array: Array, values: np.ndarray) -> None:
    library, (array,) = adopt([name], [array], 1)
    if not isinstance(library, Gpu):
        return np.copyto(array, values)
    from . import numba

    return numba.assign(library, array, values)
