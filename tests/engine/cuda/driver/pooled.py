"""As much of CuPy as numbn uses, on the driver's memory: a pool, a current stream and device."""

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
_free = defaultdict(list)  # by device, stream and size


class Device:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        self._before, current.device = current.device, self.id

    def __exit__(self, *_):
        current.device = self._before


class ndarray:
    def __init__(self, shape, dtype):
        self.shape, self.dtype, self.device = shape, np.dtype(dtype), Device(current.device)
        strides = [self.dtype.itemsize]
        for size in shape[::-1]:
            strides.insert(0, strides[0] * size)
        self.strides = tuple(strides[1:])
        self._pool = _free[current.device, current.stream, strides[0]]
        try:
            self.data = self._pool.pop()
        except IndexError:
            with numba.gpus[current.device]:
                memory = numba.current_context().memalloc(math.prod(shape) * self.dtype.itemsize)
            self.data = SimpleNamespace(ptr=memory.device_pointer_value, memory=memory)

    def __del__(self):
        self._pool.append(self.data)


empty = ndarray
cuda = SimpleNamespace(
    Device=Device, get_current_stream=lambda _: SimpleNamespace(ptr=current.stream)
)


def install():
    sys.modules["cupy"] = sys.modules[__name__]
