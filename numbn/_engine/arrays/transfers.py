"""Moving a layer's arrays to and from a GPU. Any stream may use them, so this waits for all."""

import numpy as np

from ..cuda import driver
from ..work import Array
from .gpu import Gpu
from .numba import joint, on_stream

from numba import cuda  # isort: skip (only now is it known to be NVIDIA's)


def upload(index: int | None, values: np.ndarray) -> Array:
    """To the GPU of this index, or with None to the current one."""
    index = driver.current_device() if index is None else index
    if index >= (count := driver.device_count()):
        raise ValueError(f"device is 'cuda:{index}', but the last GPU here is 'cuda:{count - 1}'")
    with driver.using(index):
        array = driver.to_device(np.array(values, order="C"))
        cuda.synchronize()
    return array


def download(library: Gpu, array: Array) -> np.ndarray:
    shape, _, dtype = library.spec(array)
    dense = on_stream(library.index, 0).empty(shape, tuple(range(len(shape))), dtype)
    _copy_alone(library, dense, array)
    with driver.using(library.index):
        return dense.copy_to_host()


def assign(library: Gpu, array: Array, values: np.ndarray) -> None:
    _copy_alone(library, array, upload(library.index, values.astype(library.spec(array).dtype)))


def _copy_alone(library: Gpu, target: Array, source: Array) -> None:
    both = joint(library, on_stream(library.index, 0))
    assert both
    with driver.using(library.index):
        cuda.synchronize()
        both.copy(target, source)
        cuda.synchronize()
