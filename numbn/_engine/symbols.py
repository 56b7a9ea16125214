"""Running a formula so that it writes itself down as LLVM instructions.

A `Symbol` stands for a number on the GPU, and for a vector of numbers on the CPU. Numba compiles
the loops around a formula; having it infer the formula's types too took most of a first call.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from .maths import Routine, reals

Builder = Any  # llvmlite's
Value = Any  # an llvmlite value, while code is generated

FLOAT32, FLOAT64 = ir.FloatType(), ir.DoubleType()
_FUSE = ("contract",)  # the one liberty taken with IEEE arithmetic: a·b + c may round once


def element_of(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def like(kind: Any, element: Any) -> Any:
    """The type of `element`s that has the shape of `kind`."""
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


def constant(kind: Any, number: float) -> Value:
    return kind([number] * kind.count if isinstance(kind, ir.VectorType) else number)


def convert(builder: Builder, value: Value, element: Any) -> Value:
    """A float or a vector of floats, in the precision of `element`."""
    target = like(value.type, element)
    if value.type == target:
        return value
    return (builder.fpext if element == FLOAT64 else builder.fptrunc)(value, target)


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def _arithmetic(instruction: str, *, reflected: bool = False) -> Callable[..., "Symbol"]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        operands = (self.value, self.lift(other))[:: -1 if reflected else 1]
        flags = {"flags": _FUSE} if instruction in ("fadd", "fsub", "fmul") else {}
        return Symbol(self.builder, getattr(self.builder, instruction)(*operands, **flags))

    return method


def _comparison(relation: str) -> Callable[..., "Symbol"]:
    return lambda self, other: Symbol(
        self.builder, self.builder.fcmp_ordered(relation, self.value, self.lift(other))
    )


class Symbol:
    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value

    def lift(self, other: Any) -> Value:
        """A number takes the type of the symbol that it meets."""
        return other.value if isinstance(other, Symbol) else constant(self.value.type, other)

    def intrinsic(self, name: str, *others: Any) -> "Symbol":
        kind = self.value.type
        lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
        name = f"llvm.{name}.{lanes}{element_of(kind).intrinsic_name}"
        operands = self.value, *map(self.lift, others)
        return Symbol(self.builder, call(self.builder, name, kind, *operands))

    __add__, __radd__ = _arithmetic("fadd"), _arithmetic("fadd", reflected=True)
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", reflected=True)
    __mul__, __rmul__ = _arithmetic("fmul"), _arithmetic("fmul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", reflected=True)
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__ = _comparison("==")  # type: ignore[assignment]

    def __neg__(self) -> "Symbol":
        return -0.0 - self

    def __abs__(self) -> "Symbol":
        """Clear the sign bit, since NVIDIA's LLVM has no `fabs`."""
        builder, kind, width = self.builder, self.value.type, 32 if reals.is_single(self) else 64
        bits = builder.bitcast(self.value, like(kind, ir.IntType(width)))
        unsigned = builder.and_(bits, constant(bits.type, (1 << width - 1) - 1))
        return Symbol(builder, builder.bitcast(unsigned, kind))

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value: use `where`")

    def clip(self, *, max: float) -> "Symbol":
        return reals.where(self < max, self, max)


@reals.where.register
def _(condition: Symbol, chosen: Any, otherwise: Any) -> Symbol:
    model = chosen if isinstance(chosen, Symbol) else otherwise
    choices = model.lift(chosen), model.lift(otherwise)
    return Symbol(condition.builder, condition.builder.select(condition.value, *choices))


@reals.sqrt.register
def _(value: Symbol) -> Symbol:
    return value.intrinsic("sqrt")


@reals.multiply_add.register
def _(first: Symbol, second: Any, addend: Any) -> Symbol:
    return first.intrinsic("fmuladd", second, addend)


@reals.ldexp.register
def _(value: Symbol, exponent: Symbol) -> Symbol:
    """Beside 2^digits, a whole number is the last bits of a float. Those move to the exponent."""
    builder, kind = value.builder, value.value.type
    width, digits, bias = (32, 23, 127) if reals.is_single(value) else (64, 52, 1023)
    bits = builder.bitcast((exponent + (2.0**digits + bias)).value, like(kind, ir.IntType(width)))
    power = builder.bitcast(builder.shl(bits, constant(bits.type, digits)), kind)
    return value * Symbol(builder, power)


@reals.is_single.register
def _(value: Symbol) -> bool:
    return bool(element_of(value.value.type) == FLOAT32)


@reals.through_single.register
def _(value: Symbol) -> Symbol:
    builder = value.builder
    return Symbol(builder, convert(builder, convert(builder, value.value, FLOAT32), FLOAT64))


def evaluate(
    builder: Builder, routine: Routine, groups: Sequence[Sequence[Value]], kind: Any
) -> list[Value]:
    """Emit a routine on groups of values, all of one `kind`."""
    symbols = [tuple(Symbol(builder, value) for value in group) for group in groups]
    return list(map(Symbol(builder, kind(None)).lift, routine.function(*symbols)))
