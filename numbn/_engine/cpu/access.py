"""The loads and stores that kernels call, on any kind of `memory`."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .elements import ELEMENTS
from .memory import WORD, Memory, Streams, Table, Uncached, pointer
from .vectors import FLOAT64, INT32, Builder, Value, Vector, convert, splat


def _intrinsic(result: Any, arguments: tuple[Any, ...], emit: Any) -> Any:
    """What `@intrinsic` returns, for an `emit(builder, words, ...)` whose first is a Memory."""

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        outcome = emit(builder, cgutils.unpack_tuple(builder, values[0]), *values[1:])
        if outcome is None:
            return context.get_dummy_value()
        packed = context.get_constant_undef(result)
        for position, value in enumerate(outcome):
            packed = builder.insert_value(packed, value, position)
        return packed

    return result(*arguments), generate


def _tuple_of(member: Any, size: int) -> Any:
    return types.BaseTuple.from_types([member] * size)


@intrinsic
def load(typing: Any, memory: Memory, index: Any) -> Any:
    """The vector at `index` in each array."""
    return _intrinsic(
        _tuple_of(Vector(memory.working), memory.size),
        (memory, types.intp),
        lambda builder, words, index: memory.load(builder, words, index, None),
    )


@intrinsic
def load_some(typing: Any, memory: Memory, index: Any, count: Any) -> Any:
    """Like `load`, where only `count` values are left."""
    result = _tuple_of(Vector(memory.working), memory.size)
    return _intrinsic(result, (memory, types.intp, types.intp), memory.load)


@intrinsic
def store(typing: Any, memory: Memory, index: Any, values: Any) -> Any:
    def emit(builder: Builder, words: list[Value], index: Value, values: Value) -> None:
        memory.store(builder, words, index, None, cgutils.unpack_tuple(builder, values))

    return _intrinsic(types.none, (memory, types.intp, values), emit)


@intrinsic
def store_some(typing: Any, memory: Memory, index: Any, count: Any, values: Any) -> Any:
    def emit(builder: Builder, words: list[Value], index: Value, count: Value, values: Any) -> None:
        memory.store(builder, words, index, count, cgutils.unpack_tuple(builder, values))

    return _intrinsic(types.none, (memory, types.intp, types.intp, values), emit)


@intrinsic
def past_the_cache(typing: Any, streams: Streams) -> Any:
    """The same arrays, as `Uncached` ones."""
    result = Uncached(streams.element, streams.present)
    return _intrinsic(result, (streams,), lambda builder, words: words)


@intrinsic
def until_aligned(typing: Any, outputs: Streams, index: Any) -> Any:
    """How far it is from `index` to where a whole vector may be stored."""

    def emit(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        return builder.and_(builder.neg(values[1]), WORD(outputs.alignment - 1))

    return types.intp(outputs, types.intp), emit


@intrinsic
def fence(typing: Any) -> Any:
    """Wait for `Uncached` stores, which other threads might otherwise see late."""

    def emit(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), emit


@intrinsic
def addresses(typing: Any, streams: Streams) -> Any:
    return _intrinsic(_tuple_of(types.int64, streams.size), (streams,), lambda _, words: words)


@intrinsic
def get(typing: Any, table: Table, index: Any) -> Any:
    """The numbers of one entry."""

    def emit(builder: Builder, words: list[Value], index: Value) -> list[Value]:
        return [builder.load(at) for at in table.pointers(builder, words[0], index, False)]

    return _intrinsic(_tuple_of(table.working, table.size), (table, types.intp), emit)


@intrinsic
def put(typing: Any, table: Table, index: Any, numbers: Any) -> Any:
    def emit(builder: Builder, words: list[Value], index: Value, numbers: Value) -> None:
        pointers = table.pointers(builder, words[0], index, False)
        for at, number in zip(pointers, cgutils.unpack_tuple(builder, numbers), strict=True):
            builder.store(number, at)

    return _intrinsic(types.none, (table, types.intp, numbers), emit)


@intrinsic
def zeros(typing: Any, table: Table) -> Any:
    """What `load` gives from a table of zeros."""
    result = _tuple_of(Vector(table.working), table.size)
    return result(table), lambda context, *_: context.get_constant_null(result)


@intrinsic
def sample(typing: Any, streams: Streams, index: Any) -> Any:
    """One value of the first array, as float64."""

    def emit(builder: Builder, words: list[Value], index: Value) -> list[Value]:
        element = ELEMENTS[streams.element]
        stored = builder.load(pointer(builder, words[0], element.stored, index), align=1)
        vector = element.decode(builder, splat(builder, stored))
        return [convert(builder, builder.extract_element(vector, INT32(0)), FLOAT64)]

    return _intrinsic(_tuple_of(types.float64, 1), (streams, types.intp), emit)


@intrinsic
def moved(typing: Any, table: Table, nbytes: Any) -> Any:
    """The table of the same form that lies `nbytes` further on."""
    return _intrinsic(
        table, (table, types.intp), lambda builder, words, by: [builder.add(words[0], by)]
    )


@intrinsic
def locate(typing: Any, memory: Memory, handles: Any, field: Any) -> Any:
    """`memory`, with the address of each array in place of its number among the `handles`.

    The address lies `field` bytes into the handle, or if that is 0, is the handle.
    """

    def emit(builder: Builder, words: list[Value], handles: Value, field: Value) -> list[Value]:
        def address(number: Value) -> Value:
            slot = pointer(builder, handles, WORD, number)
            inside = pointer(builder, builder.add(builder.load(slot), field), WORD, WORD(0))
            return builder.load(builder.select(cgutils.is_true(builder, field), inside, slot))

        return [*map(address, words[: memory.size]), *words[memory.size :]]

    return _intrinsic(memory, (memory, types.int64, types.int64), emit)
