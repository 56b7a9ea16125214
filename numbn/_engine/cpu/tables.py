"""Per-channel numbers: tables in the workspace, and the user's arrays of any float type.

Each holds several arrays side by side, so one load gives a tuple with a vector from each. All are
bare addresses: nothing checks a bound.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..symbols import FLOAT64, Builder, Value, call, constant, convert
from .elements import ELEMENTS, whole_or_part
from .native import WORD, emitted, pointer, tuple_of
from .steps import Here, Kind, Member, Spot, held_as_words, kind
from .vectors import LANES, Vector, lanes_of


@held_as_words
class Table(Kind):
    """`size` numbers for each channel or column, padded to whole vectors.

    The vectors that are used together lie together, so a loop needs one pointer for them all.
    """

    words = len(Spot._fields)

    def __init__(self, working: str, size: int) -> None:
        self.working, self.size = working, size
        super().__init__(f"Table({working}, {size})")

    def enter(self, here: Here, words: list[Value]) -> list[Value]:
        return [here.locate(*words), *words[1:]]

    @property
    def vectors(self) -> Any:
        return tuple_of(Vector(ELEMENTS[self.working].number), self.size)

    def pointers(self, builder: Builder, address: Value, index: Value, whole: bool) -> list[Value]:
        """Where the numbers of one entry are, or the vectors that start with it."""
        item = ELEMENTS[self.working].stored
        lane = WORD(0) if whole else builder.and_(index, WORD(LANES - 1))
        first = builder.add(builder.mul(builder.sub(index, lane), WORD(self.size)), lane)
        places = (builder.add(first, WORD(row * LANES)) for row in range(self.size))
        return [pointer(builder, address, item, at, whole and lanes_of(item)) for at in places]


def table(working: str, size: int, spot: Spot) -> Member:
    return Member(kind(Table, working, size), spot)


def table_bytes(working: str, size: int, length: int) -> int:
    """The room for `length` entries."""
    return -(-length // LANES) * LANES * size * ELEMENTS[working].size


def _reading(table: Table, result: Any, whole: bool) -> Any:
    def emit(builder: Builder, words: list[Value], index: Value) -> list[Value]:
        return [builder.load(at, align=1) for at in table.pointers(builder, words[0], index, whole)]

    return emitted(result, [table, types.intp], emit)


def _writing(table: Table, values: Any, whole: bool) -> Any:
    def emit(builder: Builder, words: list[Value], index: Value, values: list[Value]) -> None:
        for at, value in zip(table.pointers(builder, words[0], index, whole), values, strict=True):
            builder.store(convert(builder, value, ELEMENTS[table.working].stored), at, align=1)

    return emitted(types.none, [table, types.intp, values], emit)


@intrinsic
def fetch(typing: Any, table: Table, index: Any) -> Any:
    """The vectors at an index that LANES divides."""
    return _reading(table, table.vectors, whole=True)


@intrinsic
def keep(typing: Any, table: Table, index: Any, vectors: Any) -> Any:
    return _writing(table, vectors, whole=True)


@intrinsic
def get(typing: Any, table: Table, index: Any) -> Any:
    """The numbers of one entry."""
    return _reading(table, tuple_of(ELEMENTS[table.working].number, table.size), whole=False)


@intrinsic
def put(typing: Any, table: Table, index: Any, numbers: Any) -> Any:
    return _writing(table, numbers, whole=False)


@intrinsic
def zeros(typing: Any, table: Table) -> Any:
    """What `fetch` gives from a table of zeros."""
    return table.vectors(table), lambda context, *_: context.get_constant_null(table.vectors)


@intrinsic
def negative_zeros(typing: Any, table: Table) -> Any:
    """The start of a partial sum. Adding to −0 changes no number, so LLVM leaves that out."""
    vector = constant(lanes_of(ELEMENTS[table.working].working), -0.0)
    return emitted(table.vectors, [table], lambda *_: [vector] * table.size)


@intrinsic
def of_chunk(typing: Any, table: Table, further: Any) -> Any:
    """The table of a later chunk."""

    def emit(builder: Builder, words: list[Value], further: Value) -> list[Value]:
        address, offset, chunk_pitch = words
        return [builder.add(address, builder.mul(further, chunk_pitch)), offset, chunk_pitch]

    return emitted(table, [table, types.intp], emit)


# An absent array's kind is the number that it reads as.
_KINDS = (*ELEMENTS, 0.0, 1.0)


@held_as_words
class Parameters(Kind):
    """The user's arrays, read as float64. Their types are data, so a new mix compiles nothing."""

    def __init__(self, size: int) -> None:
        self.size, self.words = size, 3 * size
        super().__init__(f"Parameters({size})")

    def arrays(self, words: list[Value]) -> list[list[Value]]:
        """Each one's word or address, offset, and index in _KINDS."""
        return [words[at : at + 3] for at in range(0, self.words, 3)]

    def enter(self, here: Here, words: list[Value]) -> list[Value]:
        return [
            each
            for word, offset, code in self.arrays(words)
            for each in (here.builder.add(here.array(word), offset), offset, code)
        ]


def parameters(arrays: Sequence[tuple[int, int, str | float]]) -> Member:
    """From each array's word, offset and kind."""
    words = [each for word, offset, type in arrays for each in (word, offset, _KINDS.index(type))]
    return Member(kind(Parameters, len(arrays)), words)


def _by_kind(builder: Builder, emit: Callable[..., Value], result: Any, *arguments: Value) -> Value:
    """Call a function that switches on its first argument. One copy serves all the arrays."""
    value = call(builder, f"numbn.{emit.__name__}", result, *arguments)
    function = value.callee
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        entry = ir.IRBuilder(function.append_basic_block())
        blocks = [function.append_basic_block() for _ in _KINDS]
        switch = entry.switch(function.args[0], blocks[-1])
        for number, (each, block) in enumerate(zip(_KINDS, blocks, strict=True)):
            switch.add_case(number, block)
            case = ir.IRBuilder(block)
            outcome = emit(case, each, *function.args[1:])
            case.ret_void() if outcome is None else case.ret(outcome)
    return value


def _read(builder: Builder, kind: str | float, address: Value, index: Value, count: Value) -> Value:
    if isinstance(kind, float):
        return constant(lanes_of(FLOAT64), kind)
    read = ELEMENTS[kind].read
    (vector,) = whole_or_part(builder, count, lambda lanes: [read(builder, address, index, lanes)])
    return convert(builder, vector, FLOAT64)


def _write(
    builder: Builder, kind: str | float, address: Value, index: Value, count: Value, value: Value
) -> None:
    def emit(lanes: Value) -> None:
        ELEMENTS[str(kind)].write(builder, address, index, value, lanes)

    if isinstance(kind, str):
        whole_or_part(builder, count, emit)


@intrinsic
def read_parameters(typing: Any, arrays: Parameters, index: Any, count: Any) -> Any:
    """A vector from each array, of which only `count` values are left."""

    def emit(builder: Builder, words: list[Value], index: Value, count: Value) -> list[Value]:
        return [
            _by_kind(builder, _read, lanes_of(FLOAT64), code, address, index, count)
            for address, _, code in arrays.arrays(words)
        ]

    result = tuple_of(Vector(types.float64), arrays.size)
    return emitted(result, [arrays, types.intp, types.intp], emit)


@intrinsic
def write_parameters(typing: Any, arrays: Parameters, index: Any, count: Any, vectors: Any) -> Any:
    """Write the first of the vectors, one to each array, and return the others."""

    def emit(builder: Builder, words: list[Value], index: Value, count: Value, values: Any) -> Any:
        for (address, _, code), value in zip(arrays.arrays(words), values, strict=False):
            _by_kind(builder, _write, ir.VoidType(), code, address, index, count, value)
        return values[arrays.size :]

    others = tuple_of(vectors.dtype, len(vectors) - arrays.size)
    return emitted(others, [arrays, types.intp, types.intp, vectors], emit)
