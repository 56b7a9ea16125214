"""A SIMD vector type for Numba, and arithmetic on tuples of vectors.

The loops say which values share a vector instead of leaving that to LLVM. Its own vectorizer
falls back to scalar code when the output is the input, and may reorder sums only under flags that
would also undo the subtraction of a pivot. LLVM fits these vectors to the CPU's registers.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

from ..symbols import Builder, Symbol, Value, constant

INT32, INT64 = ir.IntType(32), ir.IntType(64)


def cpu_has(feature: str) -> bool:
    """Does the CPU that Numba compiles for have this feature?"""
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


LANES = 16 if cpu_has("avx512bw") else 8


class Vector(types.Type):
    """The Numba type of LANES numbers."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, lanes_of(manager.lookup(vector.element).get_value_type()))


FLAGS = Vector(types.boolean)


def lanes_of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def tuple_of(member: Any, size: int) -> Any:
    return types.BaseTuple.from_types([member] * size)


def splat(builder: Builder, value: Value) -> Value:
    """A vector with `value` in every lane."""
    first = builder.insert_element(lanes_of(value.type)(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(first, first, lanes_of(INT32)(None))


def lanes_below(builder: Builder, count: Value) -> Value:
    """Flags that are set in the first `count` lanes."""
    numbers = lanes_of(INT32)(list(range(LANES)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, INT32)))


def emitting(result: Any, arguments: Sequence[Any], emit: Callable[..., Any]) -> Any:
    """What `@intrinsic` returns, for an `emit(builder, ...)` that has lists for tuples."""

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        unpacked = [
            cgutils.unpack_tuple(builder, value) if isinstance(kind, types.BaseTuple) else value
            for kind, value in zip(arguments, values, strict=True)
        ]
        found = emit(builder, *unpacked)
        return context.make_tuple(builder, result, found) if isinstance(found, list) else found

    return result(*arguments), generate


@intrinsic
def broadcast(typing: Any, numbers: Any) -> Any:
    """Each of the numbers in every lane of a vector."""
    result = types.BaseTuple.from_types([Vector(number) for number in numbers])
    return emitting(result, [numbers], lambda builder, each: [splat(builder, n) for n in each])


@intrinsic
def plus(typing: Any, left: Any, right: Any) -> Any:
    """The sum of two tuples, member by member."""

    def emit(builder: Builder, left: list[Value], right: list[Value]) -> list[Value]:
        pairs = zip(left, right, strict=True)
        return [(Symbol(builder, a) + Symbol(builder, b)).value for a, b in pairs]

    return emitting(left, [left, right], emit)


@intrinsic
def only(typing: Any, vectors: Any, flags: Any) -> Any:
    """The vectors where the flags are set, and 0 in the other lanes, whatever those held."""

    def emit(builder: Builder, vectors: list[Value], flags: Value) -> list[Value]:
        return [builder.select(flags, each, constant(each.type, 0.0)) for each in vectors]

    return emitting(vectors, [vectors, flags], emit)


@intrinsic
def blend(typing: Any, count: Any, first: Any, rest: Any) -> Any:
    """The first `count` lanes of one tuple of vectors, and the other lanes of another."""

    def emit(builder: Builder, count: Value, first: list[Value], rest: list[Value]) -> Any:
        flags = lanes_below(builder, count)
        return [builder.select(flags, *pair) for pair in zip(first, rest, strict=True)]

    return emitting(first, [types.intp, first, rest], emit)


@intrinsic
def across(typing: Any, vectors: Any) -> Any:
    """The sum of each vector's lanes, taken pairwise."""

    def add_lanes(builder: Builder, vector: Value) -> Value:
        while half := vector.type.count // 2:
            low, high = (
                builder.shuffle_vector(vector, vector, ir.VectorType(INT32, half)(list(lanes)))
                for lanes in (range(half), range(half, 2 * half))
            )
            vector = builder.fadd(low, high)
        return builder.extract_element(vector, INT32(0))

    result = tuple_of(vectors.dtype.element, len(vectors))
    return emitting(result, [vectors], lambda builder, each: [add_lanes(builder, v) for v in each])
