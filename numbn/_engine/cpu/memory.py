"""Vector loads and stores on arrays. With NUMBA_BOUNDSCHECK=1, each one is checked.

A full-size array is a matrix of shape (outer, channels × inner), whose rows are contiguous. Where
the rows also follow each other without a gap, a column past the end of one goes on into the next.

Each function takes a tuple of arrays, with a vector for each, so a loop is the same code for one
input or five. An absent input reads as zeros.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..symbols import FLOAT32, FLOAT64, Builder, Value, call, constant, convert
from .halves import DECODERS, ENCODERS
from .passing import Absent, Group
from .vectors import FLAGS, INT32, INT64, LANES, Vector, lanes_below, lanes_of, splat, tuple_of

PAGE = 4096  # bytes. Addresses a multiple of this apart compete for a place in the L1 cache
CACHE_LINE = 64  # bytes
_AHEAD = 2048  # how many bytes ahead a streaming loop prefetches
_BYTES = ir.IntType(8).as_pointer()


def check_bounds(context: Any, builder: Builder, start: Value, count: Value, size: Value) -> None:
    if context.enable_boundscheck:
        ends_late = builder.icmp_signed(">", builder.add(start, count), size)
        is_outside = builder.or_(builder.icmp_signed("<", start, INT64(0)), ends_late)
        with builder.if_then(is_outside, likely=False):
            context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))


def working_type(element: Any) -> Any:
    """The type that the loops compute in, for arrays of this type."""
    return types.float64 if element == types.float64 else types.float32


class Matrix:
    """An array while code is generated."""

    def __init__(self, context: Any, builder: Builder, kind: Any, value: Value) -> None:
        self.context, self.builder, self.element = context, builder, kind.dtype
        array = context.make_array(kind)(context, builder, value)
        self.data, self.stored = array.data, context.get_data_type(kind.dtype)
        self.itemsize = context.get_abi_sizeof(self.stored)
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.pitch = builder.extract_value(array.strides, 0)

    def has_no_gaps(self) -> Value:
        row = self.builder.mul(self.shape[-1], INT64(self.itemsize))
        return self.builder.icmp_signed("==", self.pitch, row)

    def pointer(self, row: Value, column: Value, count: Value = None) -> Value:
        """To an element of a matrix. `count` elements from there are about to be accessed."""
        builder, (rows, columns) = self.builder, self.shape
        if count is not None and self.context.enable_boundscheck:
            rest = builder.mul(builder.sub(rows, row), columns)
            reach = builder.select(self.has_no_gaps(), rest, columns)
            check_bounds(self.context, builder, row, INT64(1), rows)
            check_bounds(self.context, builder, column, count, reach)
        start = builder.gep(builder.bitcast(self.data, _BYTES), [builder.mul(row, self.pitch)])
        return builder.gep(builder.bitcast(start, self.data.type), [column])

    def read(self, pointer: Value, count: Value = None, others: float = 0) -> Value:
        """A vector. With a `count`, only that many lanes are read, and the rest are `others`."""
        builder, vector = self.builder, lanes_of(self.stored)
        pointer = builder.bitcast(pointer, vector.as_pointer())
        if count is None:
            found = builder.load(pointer, align=1)
        else:
            arguments = pointer, INT32(1), lanes_below(builder, count), constant(vector, others)
            found = call(builder, self._masked("load"), vector, *arguments)
        return DECODERS[self.element](builder, found) if self.element in DECODERS else found

    def write(self, pointer: Value, vector: Value, count: Value = None) -> Value:
        builder = self.builder
        vector = convert(builder, vector, FLOAT64 if self.element == types.float64 else FLOAT32)
        vector = ENCODERS[self.element](builder, vector) if self.element in ENCODERS else vector
        pointer = builder.bitcast(pointer, vector.type.as_pointer())
        if count is None:
            return builder.store(vector, pointer, align=1)
        arguments = vector, pointer, INT32(1), lanes_below(builder, count)
        return call(builder, self._masked("store"), ir.VoidType(), *arguments)

    def _masked(self, verb: str) -> str:
        return f"llvm.masked.{verb}.v{LANES}{self.stored.intrinsic_name}.p0"

    @property
    def alignment(self) -> int:
        """The bytes that a streaming store must be aligned to."""
        return min(LANES * self.itemsize, CACHE_LINE)


def on_arrays(result: Any, arguments: list[Any], emit: Callable[..., Any]) -> Any:
    """What `@intrinsic` returns, for an `emit` that takes lists for tuples, and `Matrix`s."""

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        def opened(kind: Any, value: Value) -> Any:
            if isinstance(kind, types.BaseTuple | Group):
                members = kind.members if isinstance(kind, Group) else kind
                return list(map(opened, members, cgutils.unpack_tuple(builder, value)))
            if isinstance(kind, Absent):
                return None
            return Matrix(context, builder, kind, value) if isinstance(kind, types.Array) else value

        found = emit(builder, *map(opened, arguments, values))
        if isinstance(found, list):
            return context.make_tuple(builder, result, found)
        return context.get_dummy_value() if found is None else found

    return result(*arguments), generate


def _whole_or_part(builder: Builder, count: Value, emit: Callable[[Value], Any]) -> list[Value]:
    """`emit(None)` where `count` is a whole vector, or else `emit(count)`, as masks can be slow."""
    if count is None:
        return emit(None)
    outcomes = []
    with builder.if_else(builder.icmp_signed(">=", count, INT64(LANES)), likely=True) as branches:
        for branch, lanes in zip(branches, (None, count), strict=True):
            with branch:
                outcomes.append([(value, builder.block) for value in emit(lanes) or ()])
    joined = []
    for sources in zip(*outcomes, strict=True):
        joined.append(builder.phi(sources[0][0].type))
        for source in sources:
            joined[-1].add_incoming(*source)
    return joined


def _count_type(count: Any) -> Any:
    """A count of LANES is known while compiling, and is then passed on as None."""
    return count if count == types.literal(LANES) else types.intp


def _lanes(kind: Any, count: Value) -> Value:
    return count if _count_type(kind) == types.intp else None


# Full-size arrays


@intrinsic(prefer_literal=True)
def load(typing: Any, inputs: Any, row: Any, column: Any, count: Any) -> Any:
    """`count` values of each input, at most LANES."""

    def emit(builder: Builder, arrays: Any, row: Value, column: Value, number: Value) -> Any:
        places = [(each, each.pointer(row, column, number)) for each in arrays if each]
        _keep_rolled(builder)
        found = _whole_or_part(
            builder, _lanes(count, number), lambda n: [a.read(at, n) for a, at in places]
        )
        read = iter(found)
        return [next(read) if each else found[0].type(None) for each in arrays]

    result = tuple_of(Vector(working_type(inputs.members[0].dtype)), len(inputs.members))
    return on_arrays(result, [inputs, types.intp, types.intp, _count_type(count)], emit)


@intrinsic(prefer_literal=True)
def store(typing: Any, outputs: Any, row: Any, column: Any, count: Any, vectors: Any) -> Any:
    """Write the first `count` lanes of a vector to each output."""

    def emit(builder: Builder, arrays: Any, row: Value, column: Value, *what: Any) -> None:
        number, values = what
        places = [each.pointer(row, column, number) for each in arrays]

        def write(lanes: Value) -> None:
            for array, at, value in zip(arrays, places, values, strict=True):
                array.write(at, value, lanes)

        _whole_or_part(builder, _lanes(count, number), write)

    arguments = [outputs, types.intp, types.intp, _count_type(count), vectors]
    return on_arrays(types.none, arguments, emit)


@intrinsic(prefer_literal=True)
def valid(typing: Any, mask: Any, row: Any, column: Any, count: Any) -> Any:
    """Which of `count` bytes of a mask are not 0. With an absent mask, all lanes are valid."""

    def emit(builder: Builder, array: Any, row: Value, column: Value, number: Value) -> Value:
        if array is None:
            return constant(lanes_of(ir.IntType(1)), 1)
        lanes = builder.select(builder.icmp_signed("<", number, INT64(LANES)), number, INT64(LANES))
        at = array.pointer(row, column, lanes)
        (found,) = _whole_or_part(builder, _lanes(count, number), lambda n: [array.read(at, n)])
        return builder.icmp_unsigned("!=", found, found.type(None))

    return on_arrays(FLAGS, [mask, types.intp, types.intp, _count_type(count)], emit)


@intrinsic
def keep_flags(typing: Any, table: Any, row: Any, column: Any, flags: Any) -> Any:
    """Write LANES bytes that `valid` will read: a vector of flags, or one flag for all."""

    def emit(builder: Builder, array: Any, row: Value, column: Value, value: Value) -> None:
        if array is None:
            return
        value = value if flags == FLAGS else splat(builder, value)
        vector = builder.zext(value, lanes_of(array.stored))
        at = builder.bitcast(array.pointer(row, column, INT64(LANES)), vector.type.as_pointer())
        builder.store(vector, at, align=1)

    return on_arrays(types.none, [table, types.intp, types.intp, flags], emit)


def _keep_rolled(builder: Builder) -> None:
    """LLVM neither duplicates nor moves memory accesses past this, so it leaves a loop as it is."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


# Streaming stores go straight to memory, which saves reading each line of an output first.


@intrinsic
def until_aligned(typing: Any, outputs: Any, row: Any, column: Any) -> Any:
    """How many columns it is from this one to where a streaming store may start."""

    def emit(builder: Builder, arrays: Any, row: Value, column: Value) -> Value:
        first = arrays[0]
        address = builder.ptrtoint(first.pointer(row, column), INT64)
        missing = builder.and_(builder.neg(address), INT64(first.alignment - 1))
        return builder.udiv(missing, INT64(first.itemsize))

    return on_arrays(types.intp, [outputs, types.intp, types.intp], emit)


@intrinsic
def stream(typing: Any, inputs: Any, outputs: Any, row: Any, column: Any, vectors: Any) -> Any:
    """`store` whole vectors past the cache, and prefetch what follows in the inputs."""

    def emit(builder: Builder, inputs: Any, outputs: Any, *rest: Any) -> None:
        row, column, values = rest
        for array in filter(None, inputs):
            at = builder.gep(builder.bitcast(array.pointer(row, column), _BYTES), [INT64(_AHEAD)])
            to_read_data_and_keep_it = map(INT32, (0, 3, 1))
            call(builder, "llvm.prefetch.p0", ir.VoidType(), at, *to_read_data_and_keep_it)
        for array, value in zip(outputs, values, strict=True):
            written = array.write(array.pointer(row, column, INT64(LANES)), value)
            written.align = array.alignment
            written.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
        _keep_rolled(builder)  # or LLVM would merge these stores with the other branch's

    return on_arrays(types.none, [inputs, outputs, types.intp, types.intp, vectors], emit)


@intrinsic
def fence(typing: Any) -> Any:
    """Wait for the streaming stores, which other threads might otherwise see late."""
    return on_arrays(types.none, [], lambda builder: builder.fence("seq_cst") and None)


# Per-channel arrays. One that the caller did not pass is empty.


def _channels(array: Matrix, channel: Value, count: Value) -> tuple[Value, Value]:
    """Where `count` channels start, and how many of them there are: none in an empty array."""
    builder, (size,) = array.builder, array.shape
    is_empty = builder.icmp_signed("==", size, INT64(0))
    channel, count = (builder.select(is_empty, INT64(0), each) for each in (channel, count))
    check_bounds(array.context, builder, channel, count, size)
    return builder.gep(array.data, [channel]), count


@intrinsic
def load_channels(
    typing: Any, arrays: Any, absent: Any, channel: Any, count: Any, skip: Any
) -> Any:
    """`count` values of each array in float64, or for an empty array its member of `absent`.

    An array that has a row for each ghost batch is read `skip` entries further on.
    """

    def emit(
        builder: Builder, arrays: Any, absent: Any, channel: Value, count: Value, skip: Value
    ) -> Any:
        def read(array: Matrix, otherwise: Value) -> Value:
            further = builder.add(channel, skip)
            has_rows = builder.icmp_signed("<", further, array.shape[0])
            at, lanes = _channels(array, builder.select(has_rows, further, channel), count)
            found = convert(builder, array.read(at, lanes, 1.0), FLOAT64)
            return builder.select(builder.icmp_signed(">", lanes, INT64(0)), found, otherwise)

        return list(map(read, arrays, absent))

    return on_arrays(absent, [arrays, absent, *[types.intp] * 3], emit)


@intrinsic
def store_channels(typing: Any, arrays: Any, channel: Any, count: Any, vectors: Any) -> Any:
    """Write `count` lanes of a vector to each array, and return the vectors that are left over."""

    def emit(builder: Builder, arrays: Any, channel: Value, count: Value, values: Any) -> Any:
        for array, value in zip(arrays, values, strict=False):
            at, lanes = _channels(array, channel, count)

            def write(
                lanes: Value, array: Any = array, at: Value = at, value: Value = value
            ) -> None:
                array.write(at, value, lanes)

            with builder.if_then(builder.icmp_signed(">", lanes, INT64(0))):
                _whole_or_part(builder, lanes, write)
        return values[len(arrays) :]

    result = tuple_of(Vector(types.float64), len(vectors) - len(arrays.members))
    return on_arrays(result, [arrays, types.intp, types.intp, vectors], emit)
