"""Numba's device arrays, which are also what a layer on a GPU keeps its own arrays in."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..cuda import driver
from ..view import Axes
from ..work import Array
from .gpu import Gpu
from .library import Library, Spec, dense_strides
from .numpy import NUMPY

_MOST_STREAMS = 64


class Numba(Gpu):
    """Numba has no current stream. Work goes on the one that the arrays are bound to, if any."""

    def __init__(self, index: int, bound: Any) -> None:
        self.index, self.bound = index, bound
        self._handle = driver.handle_of(bound)
        self._this_thread = _Workspaces()

    def __str__(self) -> str:
        bound = f", bound to {self.bound}" if self.bound else ""
        return f"a Numba device array on cuda:{self.index}{bound}"

    def address(self, array: Array) -> int:
        return driver.address_of(array)

    def empty(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Array:
        strides = dense_strides(shape, order, dtype.itemsize)
        return driver.allocator(self.index, shape, strides, dtype, self.bound)()

    def stream(self) -> int:
        return self._handle

    def workspace(self, nbytes: int) -> Callable[[], Array]:
        """Numba pools no memory, so each stream keeps a buffer. So does each thread, since two
        threads' launches may alternate on one stream. A buffer that is outgrown stays too, since a
        captured graph may hold its address. Sizes are powers of two, so those add up to less."""
        nbytes = 1 << nbytes.bit_length()
        allocate, kept = super().workspace(nbytes), self._this_thread

        def reuse() -> Array:
            if kept.nbytes < nbytes:
                kept.buffers, kept.nbytes = [allocate(), *kept.buffers], nbytes
            return kept.buffers[0]

        return reuse


class _Workspaces(threading.local):
    nbytes = 0
    buffers: Sequence[Array] = ()


class WithGuests(Gpu):
    """Another library's arrays, and some of Numba's that are bound to no stream: a layer's own."""

    def __init__(self, host: Gpu) -> None:
        self.host, self.index = host, host.index

    def spec(self, array: Array) -> Spec:
        return super().spec(array) if _is_guest(array) else self.host.spec(array)

    def address(self, array: Array) -> int:
        return driver.address_of(array) if _is_guest(array) else self.host.address(array)

    def empty(self, shape: tuple[int, ...], order: Axes, dtype: Any) -> Array:
        return self.host.empty(shape, order, dtype)

    def stream(self) -> int:
        return self.host.stream()


_with_guests = functools.cache(WithGuests)


def _is_guest(array: Array) -> bool:
    return hasattr(array, "__cuda_ndarray__")


def on_stream(index: int, stream: Any) -> Numba:
    """The library for a stream, found by its handle, since Numba may have many objects for one."""
    known, handle = driver.belongings(index), driver.handle_of(stream)
    if (library := known.get(handle)) is None:
        library = known.setdefault(handle, Numba(index, stream if handle else 0))
        for oldest in [bound for bound in [*known] if bound][:-_MOST_STREAMS]:
            known.pop(oldest, None)
    return library


def adopt(name: str, array: Array) -> tuple[Library, Array]:
    if (owner := driver.owner_of(array)) is None:
        return NUMPY, np.asarray(array)
    if (index := driver.device_of(owner)) is None:
        raise ValueError(f"{name}'s memory was freed when its context was closed; make it again")
    library = on_stream(index, owner.stream)
    library.check_alignment(name, array)
    return library, array


def joint(first: Library, later: Library) -> Library | None:
    """The library that can work on the arrays of both, if one of them is bound to no stream."""
    if not (isinstance(first, Gpu) and isinstance(later, Numba) and first.index == later.index):
        return None
    if not later.bound:
        return first if isinstance(first, Numba) else _with_guests(first)
    return later if isinstance(first, Numba) and not first.bound else None
