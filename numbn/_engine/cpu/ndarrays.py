"""Reading NumPy's array objects from compiled code.

From Python, asking five arrays for their shapes, strides, types and addresses takes longer than
normalizing a small batch does. The offsets are those that the C APIs of CPython and NumPy fix.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .memory import WORD
from .native import builtin, peek
from .vectors import inline

_HEAD = object.__basicsize__
_TYPE, _LENGTH, ITEMS = _HEAD - 8, _HEAD, tuple.__basicsize__  # of any object, and of a tuple
DATA, _RANK, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS = range(_HEAD, _HEAD + 56, 8)
_TYPE_CODES = _HEAD + 8  # of a dtype: its kind, character, byte order and number
_ITEMSIZE = _HEAD + 24
_WRITEABLE = 0x400

_ROOM = 256  # words of a fingerprint: a dozen arrays of nine axes

_NDARRAY, _NONE = id(np.ndarray), id(None)

_BYTES = types.Object(bytes)
_new_bytes = types.ExternalFunction("PyBytes_FromStringAndSize", _BYTES(types.intp, types.intp))


@intrinsic
def _room(typing: Any) -> Any:
    """Room for a fingerprint: a pointer to it, and its address."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = cgutils.alloca_once(builder, WORD, size=_ROOM)
        return cgutils.make_anonymous_struct(builder, [words, builder.ptrtoint(words, WORD)])

    return types.Tuple([types.CPointer(types.int64), types.int64])(), emit


@inline
def _rank(array: int) -> int:
    return peek(array + _RANK) & 0xFF


@inline
def _axis(array: int, axis: int) -> tuple[int, int]:
    """Its size and stride."""
    return peek(peek(array + _SHAPE) + 8 * axis), peek(peek(array + _STRIDES) + 8 * axis)


@inline
def _span(array: int) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    low = high = peek(array + DATA)
    for axis in range(_rank(array)):
        size, stride = _axis(array, axis)
        reach = (size - 1) * stride
        low, high = (low, high + reach) if reach > 0 else (low + reach, high)
    return low, high + peek(peek(array + _DTYPE) + _ITEMSIZE)


def _fingerprint(values: int, written: int, ndarray: int, none: int) -> bytes:
    key, address = _room()
    count, size = peek(values + _LENGTH), 0
    for position in range(count):
        array = peek(values + ITEMS + 8 * position)
        if array == none:
            continue
        if peek(array + _TYPE) != ndarray or size + 3 + 2 * _rank(array) > _ROOM:
            return _new_bytes(address, 0)

        twins = 0
        if position >= count - written:
            low, high = _span(array)
            for earlier in range(position):
                other = peek(values + ITEMS + 8 * earlier)
                if other == array:
                    twins |= 1 << earlier
                elif other != none:
                    start, stop = _span(other)
                    if start < high and low < stop:
                        return _new_bytes(address, 0)

        key[size] = position << 32 | peek(array + _FLAGS) & _WRITEABLE | _rank(array)
        key[size + 1], key[size + 2] = twins, peek(peek(array + _DTYPE) + _TYPE_CODES)
        size += 3
        for axis in range(_rank(array)):
            key[size], key[size + 1] = _axis(array, axis)
            size += 2
    return _new_bytes(address, 8 * size)


@functools.cache
def _compiled() -> Callable[..., bytes]:
    return builtin(_fingerprint, _BYTES(*[types.intp] * 4))


def fingerprint(values: tuple[Any, ...], written: int) -> bytes:
    """All that the checks and the plan depend on, for a tuple of plain ndarrays and None.

    It is empty for other values, and where one of the last `written` may overlap an earlier one
    without being the same object.
    """
    if type(values[0]) is not np.ndarray:
        return b""
    return _compiled()(id(values), written, _NDARRAY, _NONE)
