"""CuPy arrays. This is imported only once the user has passed one."""

import functools
from collections.abc import Callable
from typing import Any

import cupy

from ..work import Array
from .gpu import Gpu
from .library import Axes, Library


class CuPy(Gpu):
    def __init__(self, index: int) -> None:
        self.index = index

    def __str__(self) -> str:
        return f"a CuPy array on cuda:{self.index}"

    def address(self, array: Array) -> int:
        return array.data.ptr

    def allocator(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Callable[[], Array]:
        in_memory = tuple(shape[axis] for axis in order)
        back = tuple(order.index(axis) for axis in range(len(shape)))
        is_in_order = list(order) == sorted(order)

        def empty() -> Array:
            with cupy.cuda.Device(self.index):
                array = cupy.empty(in_memory, dtype)
            return array if is_in_order else array.transpose(back)

        return empty

    def stream(self) -> int:
        return cupy.cuda.get_current_stream(self.index).ptr


on_device = functools.cache(CuPy)


def adopt(name: str, array: Array) -> tuple[Library, Array]:
    library = on_device(array.device.id)
    library.check_alignment(name, array)
    return library, array
