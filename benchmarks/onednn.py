"""oneDNN's batch norm through its C interface. conda-forge has the library as `onednn=*=omp*`."""

import ctypes
import ctypes.util
import functools
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_void_p
from typing import Any

import numpy as np

from numbn._engine.arrays.numpy import NUMPY

from .grid import EPS, Batch

# The numbers of oneDNN's enumerations.
_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3}
_TRAINING, _INFERENCE, _BACKWARD = 64, 96, 128
_GIVEN_STATISTICS, _SCALE_AND_SHIFT = 1, 2 | 4
_X, _Y, _MEAN, _VAR, _GAMMA, _BETA, _GX, _GY, _GGAMMA, _GBETA = (
    1,
    17,
    49,
    50,
    51,
    52,
    129,
    145,
    255,
    256,
)


class _Argument(ctypes.Structure):
    _fields_ = (("name", c_int), ("memory", c_void_p))


@functools.cache
def library() -> Any:
    """oneDNN, or None if the loader does not find it."""
    name = ctypes.util.find_library("dnnl")
    return name and ctypes.CDLL(name)


def _create(function: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    if status := getattr(library(), f"dnnl_{function}")(byref(handle), *arguments):
        raise NotImplementedError(f"oneDNN's {function} failed with status {status}")
    return handle


def _described(array: np.ndarray) -> c_void_p:
    numbers = c_int64 * array.ndim
    strides = numbers(*(stride // array.itemsize for stride in array.strides))
    arguments = array.ndim, numbers(*array.shape), _TYPES[array.dtype.name], strides
    return _create("memory_desc_create_with_strides", *arguments)


def onednn(batch: Batch) -> dict[str, Callable[[], Any]]:
    """Its output is allocated as numbn's is. It has no second order, and no float64."""
    if batch.x.dtype.name not in _TYPES:
        return {}
    engine = _create("engine_create", 1, ctypes.c_size_t(0))
    stream = _create("stream_create", engine, 1)
    x, gy = (np.moveaxis(array, batch.axis, 1) for array in (batch.x, batch.gy))
    if x.ndim == 2:  # its tuned kernels want a height and a width
        x, gy = (np.moveaxis(array[:, None, None], 3, 1) for array in (x, gy))
    full, eps = _described(x), c_float(EPS)

    def forward(kind: int, flags: int) -> c_void_p:
        arguments = engine, kind, full, full, eps, _SCALE_AND_SHIFT | flags, None
        return _create("batch_normalization_forward_primitive_desc_create", *arguments)

    def call_of(description: c_void_p, output: int, arrays: dict[int, np.ndarray]) -> Any:
        primitive, arrays = _create("primitive_create", description), arrays | {output: x}
        memories = {
            name: _create("memory_create", _described(array), engine, c_void_p(array.ctypes.data))
            for name, array in arrays.items()
        }
        arguments = (_Argument * len(memories))(*memories.items())

        def call() -> Any:
            out = NUMPY.empty(batch.x.shape, tuple(range(x.ndim))[: batch.x.ndim], x.dtype)
            library().dnnl_memory_set_data_handle(memories[output], c_void_p(out.ctypes.data))
            library().dnnl_primitive_execute(primitive, stream, len(arguments), arguments)
            return out, arrays  # which must outlive the call

        return call

    common = {_X: x, _GAMMA: batch.gamma, _BETA: batch.beta}
    found = common | {_MEAN: batch.mean.copy(), _VAR: batch.var.copy()}
    gradients = {_GY: gy, _GGAMMA: batch.mean.copy(), _GBETA: batch.mean.copy()}
    training = forward(_TRAINING, 0)
    arguments = engine, _BACKWARD, full, full, full, eps, _SCALE_AND_SHIFT, training, None
    backward = _create("batch_normalization_backward_primitive_desc_create", *arguments)
    given = common | {_MEAN: batch.mean, _VAR: batch.var}
    calls = {
        "inference": call_of(forward(_INFERENCE, _GIVEN_STATISTICS), _Y, given),
        "forward": call_of(training, _Y, found),
        "backward": call_of(backward, _GX, found | gradients),
    }
    calls["forward"]()  # finds the statistics for the backward pass
    return calls
