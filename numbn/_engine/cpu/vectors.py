"""A SIMD vector for Numba, and what the loops do with tuples of them.

The loops say which values share a vector instead of leaving that to LLVM. Its own vectorizer
falls back to scalar code when the output is the input, and may reorder sums only under flags that
would also undo the subtraction of a pivot. LLVM fits these vectors to the CPU's registers.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

from ..symbols import FLOAT64, Builder, Symbol, Value, call, constant, convert
from .native import INT32, emitted, tuple_of


def cpu_has(feature: str) -> bool:
    """Of the CPU that Numba compiles for."""
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


LANES = 16 if cpu_has("avx512bw") else 8

# What kernels' annotations call these values.
Vectors = tuple[Any, ...]
Lanes = Any  # a vector of booleans


class Vector(types.Type):
    """LANES numbers of one type."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, lanes_of(manager.lookup(vector.element).get_value_type()))


LANE_FLAGS = Vector(types.boolean)


def lanes_of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def splat(builder: Builder, value: Value) -> Value:
    """A vector with `value` in every lane."""
    first = builder.insert_element(lanes_of(value.type)(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(first, first, lanes_of(INT32)(None))


def lanes_below(builder: Builder, count: Value) -> Value:
    """The mask of the first `count` lanes."""
    count = builder.select(
        builder.icmp_signed("<", count, count.type(LANES)), count, count.type(LANES)
    )
    numbers = lanes_of(INT32)(list(range(LANES)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, INT32)))


@intrinsic
def between(typing: Any, start: Any, stop: Any) -> Any:
    """The lanes whose numbers are in `range(start, stop)`."""

    def emit(builder: Builder, start: Value, stop: Value) -> Value:
        return builder.xor(lanes_below(builder, start), lanes_below(builder, stop))

    return emitted(LANE_FLAGS, [types.intp, types.intp], emit)


@intrinsic
def accumulate(typing: Any, totals: Any, terms: Any, lanes: Any) -> Any:
    """`totals + terms`, member by member. The other lanes keep their totals, whatever they hold."""

    def emit(builder: Builder, totals: list[Value], terms: list[Value], lanes: Value) -> Any:
        sums = map(operator.add, *([Symbol(builder, v) for v in each] for each in (totals, terms)))
        return [
            builder.select(lanes, new.value, old) for new, old in zip(sums, totals, strict=True)
        ]

    return emitted(totals, [totals, terms, lanes], emit)


@intrinsic
def plus(typing: Any, left: Any, right: Any) -> Any:
    """Add two tuples, member by member."""
    return emitted(left, [left, right], lambda builder, *both: list(map(builder.fadd, *both)))


@intrinsic
def only(typing: Any, values: Any, lanes: Any) -> Any:
    """The values in these lanes, and 0 in the others."""

    def emit(builder: Builder, values: list[Value], lanes: Value) -> list[Value]:
        return [builder.select(lanes, value, constant(value.type, 0.0)) for value in values]

    return emitted(values, [values, lanes], emit)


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
    return emitted(result, [vectors], lambda builder, each: [add_lanes(builder, v) for v in each])


@intrinsic
def blend(typing: Any, count: Any, first: Any, rest: Any) -> Any:
    """Of two tuples of vectors, the first `count` lanes of one and the rest of the other."""

    def emit(builder: Builder, count: Value, first: list[Value], rest: list[Value]) -> Any:
        lanes = lanes_below(builder, count)
        return [builder.select(lanes, *pair) for pair in zip(first, rest, strict=True)]

    return emitted(first, [types.intp, first, rest], emit)


@intrinsic
def widen(typing: Any, values: Any) -> Any:
    """A tuple of vectors in float64, the first of them about to have a pivot subtracted.

    That one is multiplied by a 1 that LLVM cannot see through, so that the subtraction becomes a
    fused multiply-add with the same result. On AMD, conversions and additions share two of the
    four pipes, and this gives the other two their half of the work.
    """

    def emit(builder: Builder, values: list[Value]) -> list[Value]:
        first, *others = (convert(builder, value, FLOAT64) for value in values)
        if len(others) > 2 and LANES == 8:  # the sums of three inputs leave no register for the 1
            return [first, *others]
        ones = splat(builder, call(builder, "llvm.arithmetic.fence.f64", FLOAT64, FLOAT64(1)))
        return [(Symbol(builder, first) * Symbol(builder, ones)).value, *others]

    return emitted(tuple_of(Vector(types.float64), len(values)), [values], emit)


@intrinsic
def broadcast(typing: Any, numbers: Any) -> Any:
    """A tuple of numbers, each in every lane of a vector."""
    result = types.BaseTuple.from_types([Vector(number) for number in numbers])
    return emitted(result, [numbers], lambda builder, each: [splat(builder, n) for n in each])
