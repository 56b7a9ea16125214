"""Where a layer keeps its arrays, and how their values get there and back.

The user may have replaced a layer's array with one of another library. Tensors move by PyTorch's
own means, so that loading a model's state from a GPU needs no numba-cuda.
"""

import re

import numpy as np

from ..work import Array
from . import adopt
from .gpu import Gpu


def on_device(device: str, values: np.ndarray) -> Array:
    if not (found := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(device))):
        raise ValueError(f"device must be 'cpu', 'cuda' or one such as 'cuda:1', not {device!r}")
    if found[0] == "cpu":
        return values
    from . import transfers

    return transfers.upload(int(found[1]) if found[1] else None, values)


def beside(other: Array, values: np.ndarray) -> Array:
    """New values, in the library and on the device of another array."""
    library = adopt(["other"], {"other": other})[0]
    array = library.empty(values.shape, tuple(range(values.ndim)), values.dtype)
    assign("values", array, values)
    return array


def is_on_host(array: Array) -> bool:
    return type(array) is np.ndarray or not adopt(["array"], {"array": array})[0].is_gpu


def to_numpy(name: str, array: Array) -> np.ndarray:
    """Always a copy."""
    if hasattr(array, "detach"):
        is_bfloat16 = str(array.dtype) == "torch.bfloat16"  # which PyTorch cannot hand to NumPy
        array = (array.float() if is_bfloat16 else array).numpy(force=True)
    library, arrays = adopt([name], {name: array})
    array = arrays[name]
    if not isinstance(library, Gpu):
        return np.array(array)
    from . import transfers

    return transfers.download(library, array)


def assign(name: str, array: Array, values: np.ndarray) -> None:
    library, arrays = adopt([name], {name: array}, [name])
    array = arrays[name]
    if hasattr(array, "detach"):
        array.detach().copy_(array.new_tensor(values))
    elif isinstance(library, Gpu):
        from . import transfers

        transfers.assign(library, array, values)
    else:
        np.copyto(array, values)
