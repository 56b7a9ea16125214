"""The steps that read a mask once, ahead of the loops that read it for every channel."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..symbols import Builder, Value, call
from .chunks import Census, Chunk
from .elements import whole_or_part
from .native import BYTE, WORD, Address, emitted, pointer, poke
from .records import Pointer
from .steps import GO_ON, Place, enter
from .streams import as_bits, flags_at
from .tiling import MASK_BITS, Tiling
from .vectors import LANES


@intrinsic
def _bits_at(typing: Any, mask: Any, index: Any, count: Any) -> Any:
    """A bit for each of LANES bytes, of which only `count` are left."""

    def emit(builder: Builder, mask: Value, index: Value, count: Value) -> Value:
        def read(lanes: Value) -> list[Value]:
            return [as_bits(builder, flags_at(builder, mask, index, lanes))]

        return whole_or_part(builder, count, read)[0]

    return emitted(types.int64, [types.int64] * 3, emit)


@intrinsic
def _ones(typing: Any, bits: Any) -> Any:
    return emitted(types.int64, [types.int64], lambda b, v: call(b, "llvm.ctpop.i64", WORD, v))


@intrinsic
def _word_at(typing: Any, mask: Any, index: Any) -> Any:
    """A bit for each of 64 bytes."""

    def emit(builder: Builder, mask: Value, index: Value) -> Value:
        found = builder.load(pointer(builder, mask, BYTE, index, ir.VectorType(BYTE, 64)), align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", found, found.type(None)), WORD)

    return emitted(types.int64, [types.int64] * 2, emit)


class Counting(NamedTuple):
    mask: Address
    chunk: Pointer[Chunk]
    census: Pointer[Census]
    inner: int


def count(record: Pointer[Counting], place: Pointer[Place]) -> int:
    """Count a chunk's valid positions, and find the first."""
    mask, chunk, census, inner = enter(record, place)
    top, bottom, left, right = chunk[0]
    rows, width = bottom - top, right - left
    if width == inner:
        rows, width = 1, rows * width
    values, first = 0, 0
    for row in range(rows):
        at = (top + row) * inner + left
        stop = at + width
        while at < stop:
            while values and at + 64 < stop:
                values, at = values + _ones(_word_at(mask, at)), at + 64
            bits = _bits_at(mask, at, stop - at)
            if bits and not values:
                first = at + _ones((bits & -bits) - 1)
            values, at = values + _ones(bits), at + LANES
    census[0] = Census(values, first // max(inner, 1), first % max(inner, 1))
    return GO_ON


class Packing(NamedTuple):
    mask: Address
    chunk: Pointer[Chunk]
    words: Address
    inner: int
    repeats: int


def pack(record: Pointer[Packing], place: Pointer[Place]) -> int:
    """Give each interleaved row one word, with a bit for each of its positions."""
    mask, chunk, words, inner, repeats = enter(record, place)
    top, bottom, _, _ = chunk[0]
    stop, span = bottom * inner, repeats * inner
    for row in range(top // repeats, (bottom + repeats - 1) // repeats if top < bottom else 0):
        bits, at = 0, 0
        while at < min(span, stop - row * span):
            bits |= _bits_at(mask, row * span + at, stop - row * span - at) << at
            at += LANES
        poke(words + row * (MASK_BITS // 8), np.uint32(bits))
    return GO_ON


def column_bits(tiling: Tiling) -> np.ndarray:
    """The bit of a row's word that each column answers to."""
    repeat, column = np.divmod(np.arange(tiling.columns + LANES), tiling.group_size * tiling.inner)
    positions = repeat % tiling.repeats * tiling.inner + column % tiling.inner
    return (1 << positions).astype(np.uint32)
