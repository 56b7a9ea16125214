"""How each float type lies in memory, and how a vector of it becomes one to compute with.

Numba has no half types on the CPU, so these are read as 16-bit integers and converted in registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core.registry import cpu_target

from .vectors import FLOAT32, FLOAT64, INT32, LANES, Builder, Value, lanes_of

_INT16 = ir.IntType(16)
_HALVES, _SHORTS = lanes_of(ir.HalfType()), lanes_of(_INT16)
_FLOATS, _WORDS = lanes_of(FLOAT32), lanes_of(INT32)


class Element(NamedTuple):
    size: int  # bytes
    stored: Any
    working: Any
    decode: Callable[[Builder, Value], Value] = lambda builder, vector: vector
    encode: Callable[[Builder, Value], Value] = lambda builder, vector: vector


def _words(value: int) -> Value:
    return _WORDS([value] * LANES)


def _floats(value: float) -> Value:
    return _FLOATS([value] * LANES)


def _shift_to_even(builder: Builder, bits: Value, places: int) -> Value:
    """bits >> places, rounded to nearest with ties to even."""
    odd = builder.and_(builder.lshr(bits, _words(places)), _words(1))
    nudged = builder.add(builder.add(bits, _words((1 << places - 1) - 1)), odd)
    return builder.lshr(nudged, _words(places))


def _decode_bfloat16(builder: Builder, shorts: Value) -> Value:
    return builder.bitcast(builder.shl(builder.zext(shorts, _WORDS), _words(16)), _FLOATS)


def _encode_bfloat16(builder: Builder, floats: Value) -> Value:
    rounded = _shift_to_even(builder, builder.bitcast(floats, _WORDS), 16)
    is_nan = builder.fcmp_unordered("uno", floats, floats)
    return builder.trunc(builder.select(is_nan, _words(0x7FC0), rounded), _SHORTS)


def _cpu_converts_float16() -> bool:
    """Where it does not, LLVM would call a library function that a JIT cannot count on."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(",")


def _decode_float16(builder: Builder, shorts: Value) -> Value:
    if _cpu_converts_float16():
        return builder.fpext(builder.bitcast(shorts, _HALVES), _FLOATS)
    bits = builder.zext(shorts, _WORDS)
    size = builder.and_(bits, _words(0x7FFF))
    moved = builder.shl(size, _words(13))
    subnormal = builder.fmul(builder.sitofp(size, _FLOATS), _floats(2.0**-24))
    result = builder.add(moved, _words(127 - 15 << 23))
    for comparison, bound, special in (
        ("<", 0x0400, builder.bitcast(subnormal, _WORDS)),
        (">=", 0x7C00, builder.or_(moved, _words(0x7F800000))),  # infinite, or NaN
    ):
        applies = builder.icmp_signed(comparison, size, _words(bound))
        result = builder.select(applies, special, result)
    sign = builder.shl(builder.xor(bits, size), _words(16))
    return builder.bitcast(builder.or_(result, sign), _FLOATS)


def _encode_float16(builder: Builder, floats: Value) -> Value:
    if _cpu_converts_float16():
        return builder.bitcast(builder.fptrunc(floats, _HALVES), _SHORTS)
    bits = builder.bitcast(floats, _WORDS)
    size = builder.and_(bits, _words(0x7FFFFFFF))
    # Beside 0.5, a float32's last place is float16's smallest step, so this addition rounds.
    beside_half = builder.fadd(builder.bitcast(size, _FLOATS), _floats(0.5))
    subnormal = builder.sub(builder.bitcast(beside_half, _WORDS), _words(0x3F000000))
    result = _shift_to_even(builder, builder.sub(size, _words(127 - 15 << 23)), 13)
    for comparison, bound, special in (
        ("<", 127 - 14 << 23, subnormal),
        (">=", 127 + 16 << 23, _words(0x7C00)),  # infinite
        (">", 0x7F800000, _words(0x7E00)),  # NaN
    ):
        applies = builder.icmp_signed(comparison, size, _words(bound))
        result = builder.select(applies, special, result)
    sign = builder.lshr(builder.xor(bits, size), _words(16))
    return builder.trunc(builder.or_(result, sign), _SHORTS)


ELEMENTS = {
    "float32": Element(4, FLOAT32, FLOAT32),
    "float64": Element(8, FLOAT64, FLOAT64),
    "float16": Element(2, _INT16, FLOAT32, _decode_float16, _encode_float16),
    "bfloat16": Element(2, _INT16, FLOAT32, _decode_bfloat16, _encode_bfloat16),
}
