"""Numba's device arrays, which are also what a layer on a GPU keeps its own arrays in."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..cuda import driver
from ..work import Array
from .gpu import Gpu
from .library import Axes, Library, Spec, dense_strides

from numba import cuda  # isort: skip (only now is it known to be NVIDIA's)


class Numba(Gpu):
    """Numba has no current stream. Work goes on the one that the arrays are bound to, if any."""

    def __init__(self, index: int, bound: Any) -> None:
        self.index, self.bound = index, bound
        self._handle = driver.handle_of(bound)
        self._this_thread = threading.local()

    def __str__(self) -> str:
        bound = f", bound to {self.bound}" if self.bound else ""
        return f"a Numba device array on cuda:{self.index}{bound}"

    def address(self, array: Array) -> int:
        return driver.address_of(array)

    def allocator(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Callable[[], Array]:
        strides = dense_strides(shape, order, dtype.itemsize)

        def empty() -> Array:
            with driver.using(self.index):
                return cuda.device_array(shape, dtype, strides=strides, stream=self.bound)

        return empty

    def stream(self) -> int:
        return self._handle

    def workspace(self, nbytes: int) -> Callable[[], Array]:
        """Numba pools no memory, so each stream keeps a buffer. So does each thread, since two
        threads' launches may alternate on one stream."""
        allocate, kept = super().workspace(nbytes), self._this_thread

        def reuse() -> Array:
            if getattr(kept, "nbytes", -1) < nbytes:
                kept.buffer, kept.nbytes = allocate(), nbytes
            return kept.buffer

        return reuse


class WithGuests(Gpu):
    """Another library's arrays, and some of Numba's that are bound to no stream: a layer's own."""

    def __init__(self, host: Gpu) -> None:
        self.host, self.index, self._guests = host, host.index, on_stream(host.index, 0)

    def _of(self, array: Array) -> Gpu:
        return self._guests if hasattr(array, "__cuda_ndarray__") else self.host

    def key(self, arrays: Sequence[Array | None]) -> Hashable:
        return tuple([a if a is None else self.spec(a) for a in arrays])

    def spec(self, array: Array) -> Spec:
        return self._of(array).spec(array)

    def address(self, array: Array) -> int:
        return self._of(array).address(array)

    def allocator(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Callable[[], Array]:
        return self.host.allocator(shape, order, dtype)

    def stream(self) -> int:
        return self.host.stream()


on_stream = functools.lru_cache(maxsize=64)(Numba)
_with_guests = functools.cache(WithGuests)


def adopt(name: str, array: Array) -> tuple[Library, Array]:
    library = on_stream(driver.device_of(array), array.stream)
    library.check_alignment(name, array)
    return library, array


def joint(first: Library, later: Library) -> Library | None:
    """The library that can work on the arrays of both, if one of them is bound to no stream."""
    if not (isinstance(first, Gpu) and isinstance(later, Numba) and first.index == later.index):
        return None
    if not later.bound:
        return first if isinstance(first, Numba) else _with_guests(first)
    return later if isinstance(first, Numba) and not first.bound else None
