"""Reading NumPy's array objects from compiled code.

From Python, asking five arrays for their shapes, strides, types and addresses takes longer than
normalizing a small batch does. The offsets are those that the C APIs of CPython and NumPy fix.
They are checked once against a real array, and if they are wrong, Python does the asking.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .native import WORD, Address, builtin, peek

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


def _fingerprint(values: Address, written: int, ndarray: Address, none: Address) -> bytes:
    key, address = _room()
    spans = _room()[0]  # each array's first byte, and the one after its last
    count, size, position = peek(values + _LENGTH), 0, -1
    while (position := position + 1) < count:
        array = peek(values + ITEMS + 8 * position)
        spans[2 * position] = spans[2 * position + 1] = 0
        if array == none:
            continue
        if peek(array + _TYPE) != ndarray:
            return _new_bytes(address, 0)
        rank, dtype = peek(array + _RANK) & 0xFF, peek(array + _DTYPE)
        if size + 3 + 2 * rank > _ROOM:
            return _new_bytes(address, 0)

        low = high = peek(array + DATA)
        for axis in range(rank):
            length = peek(peek(array + _SHAPE) + 8 * axis)
            stride = peek(peek(array + _STRIDES) + 8 * axis)
            key[size], key[size + 1], size = length, stride, size + 2
            reach = (length - 1) * stride
            low, high = (low, high + reach) if reach > 0 else (low + reach, high)
        high += peek(dtype + _ITEMSIZE)
        spans[2 * position], spans[2 * position + 1], twins = low, high, 0

        for earlier in range(position if position >= count - written else 0):
            if peek(values + ITEMS + 8 * earlier) == array:
                twins |= 1 << earlier
            elif spans[2 * earlier] < high and low < spans[2 * earlier + 1]:
                return _new_bytes(address, 0)
        key[size], key[size + 1] = twins, peek(dtype + _TYPE_CODES)
        key[size + 2], size = position << 32 | peek(array + _FLAGS) & _WRITEABLE | rank, size + 3
    return _new_bytes(address, 8 * size)


@functools.cache
def are_readable() -> bool:
    """Does everything lie where this module expects it? No pointer is followed on trust."""
    array = np.zeros((3, 5, 7), np.complex64)[1:, ::2]
    dtype, values = array.dtype, (array, None)

    def word(owner: object, offset: int, kind: Any = ctypes.c_ssize_t) -> Any:
        is_inside = offset + ctypes.sizeof(kind) <= object.__sizeof__(owner)
        return kind.from_address(id(owner) + offset).value if is_inside else -1

    codes = word(dtype, _TYPE_CODES).to_bytes(8, "little", signed=True)
    expected = [
        (word(values, _LENGTH), 2),
        (word(values, ITEMS + 8), _NONE),
        (word(array, _TYPE), _NDARRAY),
        (word(array, DATA), array.ctypes.data),
        (word(array, _RANK) & 0xFF, 3),
        (word(array, _STRIDES) - word(array, _SHAPE), 8 * 3),  # they are allocated as one
        (word(array, _DTYPE), id(dtype)),
        (word(array, _FLAGS, ctypes.c_int) & 0xFFFF, array.flags.num & 0xFFFF | _WRITEABLE),
        ((codes[:3], codes[4]), (b"cF=", dtype.num)),
        (word(dtype, _ITEMSIZE), 8),
    ]
    if any(found != wanted for found, wanted in expected):
        return False
    axes = (ctypes.c_ssize_t * 6).from_address(word(array, _SHAPE))
    return tuple(axes) == (*array.shape, *array.strides)


@functools.cache
def _compiled() -> Callable[..., bytes]:
    return builtin(_fingerprint, _BYTES(*[types.intp] * 4))


def fingerprint(values: tuple[Any, ...], written: int) -> bytes:
    """All that the checks and the plan depend on, for a tuple of plain ndarrays and None.

    It is empty for other values, and where one of the last `written` may overlap an earlier one
    without being the same object.
    """
    if type(values[0]) is not np.ndarray or not are_readable():
        return b""
    return _compiled()(id(values), written, _NDARRAY, _NONE)
