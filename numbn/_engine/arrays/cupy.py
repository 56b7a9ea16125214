"""CuPy arrays. This is imported only once the user has passed one."""

import functools
from typing import Any

import cupy

from ..view import Axes
from ..work import Array
from .gpu import Gpu
from .library import Library


class CuPy(Gpu):
    def __init__(self, index: int) -> None:
        self.index = index

    def __str__(self) -> str:
        return f"a CuPy array on cuda:{self.index}"

    def address(self, array: Array) -> int:
        return array.data.ptr

    def empty(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Array:
        with cupy.cuda.Device(self.index):
            array = cupy.empty(tuple([shape[axis] for axis in order]), dtype)
        back = sorted(range(len(order)), key=order.__getitem__)
        return array if back == sorted(back) else array.transpose(back)

    def stream(self) -> int:
        return cupy.cuda.get_current_stream(self.index).ptr


on_device = functools.cache(CuPy)


def adopt(name: str, array: Array) -> tuple[Library, Array]:
    library = on_device(array.device.id)
    library.check_alignment(name, array)
    return library, array
