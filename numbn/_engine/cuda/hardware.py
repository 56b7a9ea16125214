"""The host's dealings with the CUDA driver: all the code that the simulator cannot reach."""

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import types
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import driver
from numba.cuda.cudadrv.error import CudaSupportError

from ..caching import cached
from .intrinsics import WARP
from .signatures import Source
from .tiling import Limits

LIMITS = Limits(warp=WARP, threads=256, blocks=1024, rows=16)


@functools.cache
def device_count() -> int:
    try:
        return len(cuda.gpus)
    except CudaSupportError as error:
        raise RuntimeError(
            "numbn found no NVIDIA GPU with a working driver. Check that `nvidia-smi` lists one "
            "and that CUDA_VISIBLE_DEVICES does not hide it, or keep the arrays on the CPU"
        ) from error


def current_device() -> int:
    device_count()
    return 0 if (current := cuda.gpus.current) is None else current.id


def device_of(array: Any) -> int:
    return array.gpu_data.context.device.id


def address_of(array: Any) -> int:
    return array.device_ctypes_pointer.value or 0


def handle_of(stream: Any) -> int:
    return int(stream.__cuda_stream__()[1]) if stream else 0


def to_device(values: np.ndarray) -> Any:
    """Any C-contiguous array. `cuda.to_device` itself takes no bfloat16, which has no buffer."""
    memory = cuda.to_device(values.reshape(-1).view(np.uint8)).gpu_data
    return DeviceNDArray(values.shape, values.strides, values.dtype, gpu_data=memory)


@functools.cache
def using(device: int) -> AbstractContextManager[None]:
    """Makes the device's primary context current, and then restores the caller's."""
    device_count()
    # On first meeting a device, Numba replaces the current context and does not put it back.
    callers = driver.cuCtxGetCurrent()
    cuda.gpus[device].get_primary_context()
    driver.cuCtxSetCurrent(callers)
    return cuda.gpus[device]


@functools.cache
def compiled(source: Source) -> Any:
    jit = functools.partial(cuda.jit, types.void(*source.arguments))
    # There is nothing to link, and without LTO a card runs the very PTX that the tests inspect.
    return cached(jit, source.function, source.name, lto=False)


def prepare(source: Source, blocks: int, threads: int, shared: int) -> Callable[..., None]:
    """A function of a stream's handle and the kernel's arguments. Use both inside `using`."""
    kernel = compiled(source)

    @functools.lru_cache(maxsize=64)
    def on(stream: int) -> Any:
        with warnings.catch_warnings():  # a small batch needs few blocks
            warnings.filterwarnings("ignore", "(?s).*Grid size")
            return kernel[blocks, threads, stream and cuda.external_stream(stream), shared]

    return lambda stream, *arguments: on(stream)(*arguments)
