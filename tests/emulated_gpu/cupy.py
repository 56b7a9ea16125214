"""As much of CuPy as numbn uses, on the driver's memory: a pool, a current stream and device."""

import ctypes
import math
import sys
import threading
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
from numba import cuda as numba


class _Current(threading.local):
    device = stream = 0


current = _Current()
_blocks = []  # the pool never gives one back
_free = defaultdict(list)  # their addresses, by device, stream and size


class Device:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        self._before, current.device = current.device, self.id

    def __exit__(self, *_):
        current.device = self._before


class _Memory:
    """It goes back to the pool when no array refers to it."""

    def __init__(self, nbytes):
        self._pool = _free[current.device, current.stream, nbytes]
        try:
            self.ptr = self._pool.pop()
        except IndexError:
            with numba.gpus[current.device]:
                _blocks.append(block := numba.current_context().memalloc(max(nbytes, 1)))
            self.ptr = block.device_pointer_value

    def __del__(self):
        self._pool.append(self.ptr)


class ndarray:
    def __init__(self, shape, dtype, data=None, strides=None):
        self.shape, self.dtype, self.device = tuple(shape), np.dtype(dtype), Device(current.device)
        steps = [self.dtype.itemsize]
        for size in shape[::-1]:
            steps.insert(0, steps[0] * size)
        self.strides = strides or tuple(steps[1:])
        self.data = data or _Memory(steps[0])

    def transpose(self, axes):
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return ndarray(shape, self.dtype, self.data, strides)

    def view_on_host(self):
        """The device's memory is the host's."""
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        memory = (ctypes.c_char * nbytes).from_address(self.data.ptr)
        return np.ndarray(self.shape, self.dtype, memory, 0, self.strides)

    def get(self):
        return self.view_on_host().copy("K")

    def __rmul__(self, factor):
        return asarray(factor * self.get())

    def __getitem__(self, index):
        return self.view_on_host()[index]

    def __setitem__(self, index, values):
        self.view_on_host()[index] = values

    def __array__(self, dtype=None, copy=None):
        return self.get()


def asarray(values):
    if hasattr(values, "device_ctypes_pointer"):  # one of Numba's
        data = SimpleNamespace(ptr=values.device_ctypes_pointer.value, owner=values)
        return ndarray(values.shape, values.dtype, data, values.strides)
    array = ndarray(values.shape, values.dtype, strides=values.strides)
    array[...] = values
    return array


def ones_like(array):
    return asarray(np.ones(array.shape, array.dtype))


empty = ndarray
random = SimpleNamespace(
    standard_normal=lambda *a, **k: asarray(np.random.default_rng(0).standard_normal(*a, **k))
)
cuda = SimpleNamespace(
    Device=Device, get_current_stream=lambda _: SimpleNamespace(ptr=current.stream)
)


def install():
    sys.modules["cupy"] = sys.modules[__name__]
