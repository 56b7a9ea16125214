"""How each float type lies in memory, and how a vector of it becomes one to compute with.

Numba has no half types on the CPU, so these are read as 16-bit integers and converted in registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types

from ..symbols import FLOAT32, FLOAT64, Builder, Value, call, convert
from .native import INT32, WORD, pointer
from .vectors import LANES, cpu_has, lanes_below, lanes_of

_INT16 = ir.IntType(16)
_HALVES, _SHORTS = lanes_of(ir.HalfType()), lanes_of(_INT16)
_FLOATS, _WORDS = lanes_of(FLOAT32), lanes_of(INT32)


class Element(NamedTuple):
    size: int  # bytes
    stored: Any
    working: Any
    decode: Callable[[Builder, Value], Value] = lambda builder, vector: vector
    encode: Callable[[Builder, Value], Value] = lambda builder, vector: vector

    @property
    def number(self) -> Any:
        """Numba's name for the working type."""
        return types.float64 if self.working == FLOAT64 else types.float32

    def read(self, builder: Builder, address: Value, index: Value, count: Value = None) -> Value:
        """A vector in working precision. With a `count`, only that many lanes are read."""
        vector = lanes_of(self.stored)
        at = pointer(builder, address, self.stored, index, vector)
        if count is None:
            return self.decode(builder, builder.load(at, align=1))
        arguments = at, INT32(1), lanes_below(builder, count), vector(None)
        return self.decode(builder, call(builder, self._masked("load"), vector, *arguments))

    def write(
        self, builder: Builder, address: Value, index: Value, value: Value, count: Value = None
    ) -> Value:
        value = self.encode(builder, convert(builder, value, self.working))
        at = pointer(builder, address, self.stored, index, value.type)
        if count is None:
            return builder.store(value, at, align=1)
        arguments = value, at, INT32(1), lanes_below(builder, count)
        return call(builder, self._masked("store"), ir.VoidType(), *arguments)

    def _masked(self, verb: str) -> str:
        return f"llvm.masked.{verb}.v{LANES}{self.stored.intrinsic_name}.p0"


def whole_or_part(builder: Builder, count: Value, emit: Callable[[Value], Any]) -> list[Value]:
    """`emit(None)` where a whole vector is left, else `emit(count)`: masks can be slow."""
    if count is None:
        return emit(None)
    outcomes = []
    whole = builder.icmp_signed(">=", count, WORD(LANES))
    with builder.if_else(whole, likely=True) as branches:
        for branch, lanes in zip(branches, (None, count), strict=True):
            with branch:
                outcomes.append([(value, builder.block) for value in emit(lanes) or ()])
    joined = []
    for sources in zip(*outcomes, strict=True):
        joined.append(builder.phi(sources[0][0].type))
        for source in sources:
            joined[-1].add_incoming(*source)
    return joined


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


ELEMENTS = {
    "float32": Element(4, FLOAT32, FLOAT32),
    "float64": Element(8, FLOAT64, FLOAT64),
    "float16": Element(2, _INT16, FLOAT32, _decode_float16, _encode_float16),
    "bfloat16": Element(2, _INT16, FLOAT32, _decode_bfloat16, _encode_bfloat16),
}
