"""Converting vectors of the 16-bit float types to float32 and back, in registers.

Numba has neither type on the CPU. So the kernels see an array of float16 as one of uint16, and an
array of bfloat16 as one of int16.
"""

from llvmlite import binding, ir
from numba import types

from ..symbols import FLOAT32, Builder, Value
from .vectors import INT32, LANES, cpu_has, lanes_of

_HALVES, _SHORTS = lanes_of(ir.HalfType()), lanes_of(ir.IntType(16))
_FLOATS, _WORDS = lanes_of(FLOAT32), lanes_of(INT32)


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
    """On a CPU that does not, LLVM would call a library function that a JIT cannot count on."""
    return binding.get_process_triple().startswith(("aarch64", "arm64")) or cpu_has("f16c")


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


STORED_AS = {"float16": types.uint16, "bfloat16": types.int16}
DECODERS = {types.uint16: _decode_float16, types.int16: _decode_bfloat16}
ENCODERS = {types.uint16: _encode_float16, types.int16: _encode_bfloat16}
