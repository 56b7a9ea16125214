"""The host's dealings with the CUDA driver.

numba-cuda compiles the kernels, but its dispatcher would take most of a call's time to launch them.
So they are loaded and launched here. A loaded kernel belongs to no context, and outlives them all.
"""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as bindings
from numba import cuda
from numba.cuda import types
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import CudaAPIError, MemoryPointer, driver
from numba.cuda.cudadrv.error import CudaSupportError

from ..caching import cached
from .signatures import Source, leaves
from .tiling import THREADS

# A launch, from a stream's handle and the kernel's parameters as a flat tuple.
Queue = Callable[[int, Any], None]

# Held while a device, a kernel or a schedule is first made: numba-cuda's tables of those are not
# safe between threads, and `functools.cache` lets two threads compute one entry.
first_use = threading.RLock()

_MOST_PARAMETERS = 128
_CELL = {types.float32: "f4x", types.float64: "d", types.int64: "q"}  # pointers are "Q"


# Devices


@functools.cache
def device_count() -> int:
    try:
        with first_use:
            return len(cuda.gpus)
    except CudaSupportError as error:
        raise RuntimeError(
            "numbn found no NVIDIA GPU with a working driver. Check that `nvidia-smi` lists one "
            "and that CUDA_VISIBLE_DEVICES does not hide it, or keep the arrays on the CPU"
        ) from error


def current_device() -> int:
    device_count()
    return 0 if (current := cuda.gpus.current) is None else current.id


def _check(status: Any, *_: Any) -> None:
    """Raise a failed call's error. The calls of a launch skip Numba's wrapper, which logs."""
    if status:
        raise CudaAPIError(status, f"the CUDA driver answered numbn with {status.name}")


class _Device:
    """Makes a device's primary context current, and then restores the caller's."""

    def __init__(self, index: int) -> None:
        device_count()
        with first_use:
            self._device = driver.get_device(index)

    def context(self) -> Any:
        """Numba's, which is a new one after `cuda.close()`."""
        if (context := self._device.primary_context) is None:
            # In making it, Numba replaces the current context and does not put it back.
            with first_use:
                callers = driver.cuCtxGetCurrent()
                context = self._device.get_primary_context()
                driver.cuCtxSetCurrent(callers)
        return context

    def is_current(self) -> bool:
        """It usually is, and asking takes less time than entering and leaving."""
        return bindings.cuCtxGetCurrent()[1] == self.context().handle

    def __enter__(self) -> Any:
        context = self.context()
        _check(*bindings.cuCtxPushCurrent(context.handle))
        return context

    def __exit__(self, *_: object) -> None:
        _check(*bindings.cuCtxPopCurrent())


using = functools.cache(_Device)


def belongings(device: int) -> dict[Any, Any]:
    """A place for what `cuda.close()` makes void: the device's memory and its streams."""
    return using(device).context().extras.setdefault(__name__, {})


# Numba's arrays


def owner_of(array: Any) -> Any:
    """The array that knows where this one lies, or None if it is not on a device after all.

    Managed and mapped arrays are NumPy's too, and so pass their class to their views and copies.
    """
    while array is not None and not hasattr(array, "gpu_data"):
        array = getattr(array, "base", None)
    return array


def device_of(owner: Any) -> int | None:
    """None if its memory has gone with its context."""
    try:
        context = owner.gpu_data.context
        device = context.device
        is_alive = device.primary_context and device.primary_context.extras is context.extras
        return device.id if is_alive else None
    except ReferenceError:
        return None


def address_of(array: Any) -> int:
    if (owner := owner_of(array)) is array:
        return array.gpu_data.device_ctypes_pointer.value or 0
    return address_of(owner) + array.ctypes.data - owner.ctypes.data


def handle_of(stream: Any) -> int:
    return int(stream.__cuda_stream__()[1]) if stream else 0


def allocator(
    device: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, stream: Any
) -> Callable[[], Any]:
    """`cuda.device_array`, with the layout worked out once."""
    with using(device) as context:
        nothing = MemoryPointer(context, bindings.CUdeviceptr(0), 0)
        model = vars(DeviceNDArray(shape, strides, dtype, stream, nothing))
        context.prepare_for_use()

    def empty() -> Any:
        array = DeviceNDArray.__new__(DeviceNDArray)
        vars(array).update(model)
        if array.alloc_size:
            with using(device) as context:
                array.gpu_data = context.memalloc(array.alloc_size)
        return array

    return empty


def to_device(values: np.ndarray) -> Any:
    """Any C-contiguous array. `cuda.to_device` itself takes no bfloat16, which has no buffer."""
    memory = cuda.to_device(values.reshape(-1).view(np.uint8)).gpu_data
    return DeviceNDArray(values.shape, values.strides, values.dtype, gpu_data=memory)


@contextlib.contextmanager
def borrowed(arrays: Sequence[np.ndarray]) -> Iterator[list[int]]:
    """The addresses of copies of contiguous arrays on the current device, which are copied back at
    the end. This waits for the device. Numba's own memory would be freed at some later time,
    perhaps in the middle of a graph capture."""
    with contextlib.ExitStack() as stack:
        addresses = []
        for array in arrays:
            addresses.append(int(driver.cuMemAlloc(array.nbytes)))
            stack.callback(driver.cuMemFree, addresses[-1])
            driver.cuMemcpyHtoD(addresses[-1], array.ctypes.data, array.nbytes)
        yield addresses
        for array, address in zip(arrays, addresses, strict=True):
            driver.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes)


def is_capturing(stream: int) -> bool:
    """Whether a graph is being captured from a stream of the current device."""
    return bool(driver.cuStreamIsCapturing(stream))


# Kernels


@functools.cache
def compiled(source: Source) -> Any:
    """Numba's kernel, which has the code for any device."""
    jit = functools.partial(cuda.jit, types.void(*source.arguments))
    bounds = {"launch_bounds": (THREADS, 3)} if source.is_light else {}
    # There is nothing to link, and without LTO a card runs the very PTX that the tests execute.
    (kernel,) = cached(jit, source.function, source.name, lto=False, **bounds).overloads.values()
    return kernel


@functools.cache
def _loaded(source: Source, device: int) -> Any:
    """The kernel for that device, which must be current. A launch takes it as a function."""
    kernel = compiled(source)
    library = driver.cuLibraryLoadData(kernel.library.get_cubin().code, [], [], 0, [], [], 0)
    return bindings.CUfunction(int(driver.cuLibraryGetKernel(library, kernel.entry_name.encode())))


class _Parameters(threading.local):
    """A thread's cell of 8 bytes for each parameter, and the table of their addresses that a launch
    takes. The driver has copied them by the time that it returns, under graph capture too."""

    def __init__(self) -> None:
        self.cells = (ctypes.c_uint64 * _MOST_PARAMETERS)()
        first = ctypes.addressof(self.cells)
        self._table = type(self.cells)(*range(first, first + ctypes.sizeof(self.cells), 8))
        self.table = ctypes.addressof(self._table)


_parameters = _Parameters()
_stream = functools.lru_cache(maxsize=64)(bindings.CUstream)


def prepare(source: Source, blocks: int, threads: int, shared: int) -> Queue:
    """Call this under `first_use`, and both it and its result with the device current."""
    function = _loaded(source, current_device())
    fill = struct.Struct("".join(_CELL.get(kind, "Q") for kind in leaves(source.arguments)))
    grid = function, blocks, 1, 1, threads, 1, 1, shared

    def launch(stream: int, numbers: tuple[Any, ...]) -> None:
        fill.pack_into(_parameters.cells, 0, *numbers)
        _check(*bindings.cuLaunchKernel(*grid, _stream(stream), _parameters.table, 0))

    return launch


def zero(stream: int, span: tuple[int, int]) -> None:
    """Queue the zeroing of some memory, given by its address and its bytes."""
    _check(*bindings.cuMemsetD8Async(span[0], 0, span[1], _stream(stream)))
