"""The floor: threaded loops that read each input once and write each output once."""

import functools
from collections.abc import Callable
from typing import Any

import numba

from numbn._engine.arrays.numpy import NUMPY

from .grid import Batch


@numba.njit(parallel=True, cache=True)
def _one_to_one(x: Any, y: Any) -> None:
    for i in numba.prange(x.size):
        y[i] = ~x[i]


@numba.njit(parallel=True, cache=True)
def _two_to_one(x: Any, g: Any, y: Any) -> None:
    for i in numba.prange(x.size):
        y[i] = x[i] ^ g[i]


@numba.njit(parallel=True, cache=True)
def _three_to_two(x: Any, g: Any, u: Any, y: Any, z: Any) -> None:
    for i in numba.prange(x.size):
        y[i], z[i] = x[i] ^ g[i], x[i] ^ u[i]


def floor(batch: Batch) -> dict[str, Callable[[], Any]]:
    x, g, u = (array.reshape(-1).view(f"u{array.itemsize}") for array in batch[:3])
    empty = functools.partial(NUMPY.empty, x.shape, (0,), x.dtype)  # as the operations allocate
    return {
        "inference": lambda: _one_to_one(x, empty()),
        "forward": lambda: _one_to_one(x, empty()),
        "backward": lambda: _two_to_one(x, g, empty()),
        "second order": lambda: _three_to_two(x, g, u, empty(), empty()),
    }
