"""A SIMD vector for Numba, on which the formulas run as they stand.

The loops say which values share a vector instead of leaving that to LLVM. Its own vectorizer
falls back to scalar code when the output is the input, and may reorder sums only under flags that
would also undo the subtraction of a pivot. LLVM fits these vectors to the CPU's registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

from ..maths import where

LANES = 8
FLOAT32, FLOAT64, INT32 = ir.FloatType(), ir.DoubleType(), ir.IntType(32)

Value = Any  # an llvmlite value, while code is generated
Builder = Any

# A part of a kernel. Python never calls one, so its arguments are whatever Numba infers.
# The last two options skip work that such a part has no use for, and shorten a first call.
inline = register_jitable(
    forceinline=True, error_model="numpy", no_cfunc_wrapper=True, no_rewrites=True
)
# A part that only passes work on. Numba would optimize all that it calls again, so it is pasted in.
pasted = njit(inline="always")


class Vector(types.Type):
    """LANES numbers of one type."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, lanes_of(manager.lookup(vector.element).get_value_type()))


def lanes_of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def splat(builder: Builder, value: Value) -> Value:
    """A vector with `value` in every lane."""
    first = builder.insert_element(lanes_of(value.type)(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(first, first, lanes_of(INT32)(None))


def lanes_below(builder: Builder, count: Value) -> Value:
    """The mask of the first `count` lanes."""
    numbers = lanes_of(INT32)(list(range(LANES)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, INT32)))


def convert(builder: Builder, value: Value, element: Any) -> Value:
    """A float or a vector of floats, in the precision of `element`."""
    target = lanes_of(element) if isinstance(value.type, ir.VectorType) else element
    if value.type == target:
        return value
    return (builder.fpext if element == FLOAT64 else builder.fptrunc)(value, target)


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _as_vector(context: Any, builder: Builder, value: Value, kind: Any, vector: Vector) -> Value:
    if isinstance(kind, Vector):
        return value
    return splat(builder, context.cast(builder, value, kind, vector.element))


def _define_binary(function: Any, emit: Callable[..., Value], result: Any = None) -> None:
    """Let `function` take two vectors, or a vector and a number."""

    def vector_in(left: Any, right: Any) -> Vector | None:
        vectors = {kind for kind in (left, right) if not isinstance(kind, types.Number)}
        return kind if len(vectors) == 1 and isinstance(kind := vectors.pop(), Vector) else None

    @type_callable(function)
    def typer(context: Any) -> Any:
        return lambda left, right: (vector := vector_in(left, right)) and (result or vector)

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    @lower_builtin(function, types.Number, Vector)
    def lower(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        vector = vector_in(*signature.args)
        assert vector
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair, vector) for pair in pairs))


def _define_unary(function: Any, emit: Callable[..., Value]) -> None:
    type_callable(function)(lambda _: lambda value: value if isinstance(value, Vector) else None)
    lower_builtin(function, Vector)(lambda _, builder, __, arguments: emit(builder, *arguments))


_FUSE = ("contract",)  # the one liberty taken with IEEE arithmetic: a·b + c may round once
_MASK = Vector(types.boolean)

_define_binary(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_FUSE))
_define_binary(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FUSE))
_define_binary(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FUSE))
_define_binary(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define_binary(operator.and_, lambda builder, a, b: builder.and_(a, b))
_define_binary(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), _MASK)
_define_binary(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), _MASK)
_define_binary(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), _MASK)
_define_unary(operator.neg, lambda builder, a: builder.fneg(a))
_define_unary(math.sqrt, lambda builder, a: call(builder, f"llvm.sqrt.v{LANES}f64", a.type, a))


@type_callable(where)
def _type_where(context: Any) -> Any:
    return lambda condition, chosen, otherwise: chosen if condition == _MASK else None


@lower_builtin(where, Vector, Vector, types.Any)
def _lower_where(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
    condition, chosen, otherwise = arguments
    otherwise = _as_vector(context, builder, otherwise, signature.args[2], signature.return_type)
    return builder.select(condition, chosen, otherwise)


def _each(builder: Builder, emit: Callable[..., Value], *tuples: Value) -> Value:
    """Apply `emit` across the members of equally long tuples."""
    members = zip(*(cgutils.unpack_tuple(builder, values) for values in tuples), strict=True)
    return cgutils.pack_array(builder, [emit(*values) for values in members])


@intrinsic
def plus(typing: Any, left: Any, right: Any) -> Any:
    """Add two tuples, member by member."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return _each(builder, lambda a, b: builder.fadd(a, b, flags=_FUSE), *arguments)

    return left(left, right), emit


@intrinsic
def across(typing: Any, vectors: Any) -> Any:
    """The sum of each vector's lanes, taken pairwise."""

    def add_lanes(builder: Builder, vector: Value) -> Value:
        for gap in (4, 2, 1):
            partners = lanes_of(INT32)([lane ^ gap for lane in range(LANES)])
            vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, partners))
        return builder.extract_element(vector, INT32(0))

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return _each(builder, lambda vector: add_lanes(builder, vector), *arguments)

    return types.UniTuple(vectors.dtype.element, len(vectors))(vectors), emit


@intrinsic
def blend(typing: Any, count: Any, first: Any, rest: Any) -> Any:
    """Of two tuples of vectors, the first `count` lanes of one and the rest of the other."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        mask = lanes_below(builder, arguments[0])
        return _each(builder, lambda a, b: builder.select(mask, a, b), *arguments[1:])

    return first(types.intp, first, rest), emit


@intrinsic
def mute(typing: Any, count: Any, values: Any, pivot: Any) -> Any:
    """Values whose first `count` lanes add nothing to a sum: x is the pivot, and the rest are 0."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        count, loud, pivot = arguments
        silent = builder.insert_value(loud.type(None), pivot, 0)
        mask = lanes_below(builder, count)
        return _each(builder, lambda a, b: builder.select(mask, a, b), silent, loud)

    return values(types.intp, values, pivot), emit


@intrinsic
def widen(typing: Any, values: Any) -> Any:
    """A tuple of vectors in float64, the first of them about to have a pivot subtracted.

    That one is multiplied by a 1 that LLVM cannot see through, so that the subtraction becomes a
    fused multiply-add with the same result. On AMD, conversions and additions share two of the
    four pipes, and this gives the other two their half of the work.
    """

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        wide = _each(builder, lambda value: convert(builder, value, FLOAT64), *arguments)
        if len(values) > 2:  # the sums of three leave no register for the 1
            return wide
        ones = splat(builder, call(builder, "llvm.arithmetic.fence.f64", FLOAT64, FLOAT64(1)))
        first = builder.fmul(builder.extract_value(wide, 0), ones, flags=_FUSE)
        return builder.insert_value(wide, first, 0)

    return types.UniTuple(Vector(types.float64), len(values))(values), emit


@intrinsic
def broadcast(typing: Any, numbers: Any) -> Any:
    """A tuple of numbers, each in every lane of a vector."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return _each(builder, lambda number: splat(builder, number), *arguments)

    return types.UniTuple(Vector(numbers.dtype), len(numbers))(numbers), emit


@intrinsic
def _through_float32(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return convert(builder, convert(builder, arguments[0], FLOAT32), FLOAT64)

    return vector(vector), emit


@inline
def round_to_float32(vector: Any) -> Any:
    return _through_float32(vector)


@inline
def round_to_float64(vector: Any) -> Any:
    return vector
