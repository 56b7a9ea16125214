"""The devices that the engine's behavioural tests run on.

Under `python -m tests.emulated_gpu` that is the emulated GPU alone. Otherwise it is the CPU, and on
a machine with a GPU each array library that is installed.
"""

import importlib.util
import os
import shutil

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import byte_bounds

from . import emulated_gpu


class Cpu:
    name = "cpu"
    layer_device = "cpu"

    def put(self, array):
        """An array on the device with the values and strides of a NumPy one."""
        return array

    def get(self, array):
        return np.asarray(array)


def memory_of(array):
    """A copy of the bytes that an array spans, and the offset in them of its first element.

    The offset keeps the array's misalignment, for a device whose allocations are all aligned.
    """
    low, high = byte_bounds(array) if array.size else (0, 0)
    offset = array.ctypes.data - low + low % 16 if array.size else 0
    memory = np.zeros(max(high - low + low % 16, 1), np.uint8)  # with no room to overrun into
    np.ndarray(array.shape, array.dtype, memory, offset, array.strides)[...] = array
    return memory, offset


class Gpu:
    layer_device = "cuda"


class NumbaGpu(Gpu):
    name = "gpu_numba"

    def put(self, array):
        from numba import cuda
        from numba.cuda.cudadrv.devicearray import DeviceNDArray

        array = np.asarray(array)
        memory, offset = memory_of(array)
        whole = cuda.to_device(memory)  # unless it has a name, it is freed before it is viewed
        data = whole.gpu_data.view(offset)
        return DeviceNDArray(array.shape, array.strides, array.dtype, gpu_data=data)

    def get(self, array):
        return array.bind(0).copy_to_host()


class CuPyGpu(Gpu):
    name = "gpu_cupy"

    def put(self, array):
        import cupy

        array = np.asarray(array)
        memory, offset = memory_of(array)
        data = cupy.asarray(memory).data + offset
        return cupy.ndarray(array.shape, array.dtype, data, array.strides)

    def get(self, array):
        if hasattr(array, "copy_to_host"):  # one of a layer's own
            return array.copy_to_host()
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        bits = array.transpose(order).view(f"u{array.itemsize}").get()
        return bits.view(array.dtype).transpose(np.argsort(order))


class TorchGpu(Gpu):
    name = "gpu_torch"

    def put(self, array):
        import torch

        array = np.asarray(array)
        if any(stride < 0 for stride in array.strides):  # which PyTorch has no way to say
            array = array.copy()
        memory, offset = memory_of(array)
        elements = torch.from_numpy(memory).cuda().view(getattr(torch, array.dtype.name))
        strides = [stride // array.itemsize for stride in array.strides]
        return elements.as_strided(array.shape, strides, offset // array.itemsize)

    def get(self, array):
        import torch

        if hasattr(array, "copy_to_host"):
            return array.copy_to_host()
        if array.dtype == torch.bfloat16:
            return array.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return array.cpu().numpy()


def _gpus():
    if not (shutil.which("nvidia-smi") and importlib.util.find_spec("numba_cuda")):
        return []
    from numba import cuda

    if not cuda.is_available():
        return []
    found = [NumbaGpu()]
    if importlib.util.find_spec("cupy"):
        found.append(CuPyGpu())
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available():
        found.append(TorchGpu())
    return found


EMULATING = emulated_gpu.VARIABLE in os.environ
if EMULATING:  # this may be a process that the emulator's has started
    emulated_gpu.install(int(os.environ[emulated_gpu.VARIABLE]))
GPUS = [NumbaGpu()] if EMULATING else _gpus()
DEVICES = GPUS if EMULATING else [Cpu(), *GPUS]
