"""The three kinds of memory that kernels load vectors from and store them to.

Each holds several arrays side by side, so one `load` gives a tuple with a vector from each, and a
loop is the same code for one input or three. All are bare addresses: nothing checks a bound.
"""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from .elements import ELEMENTS, Element
from .vectors import (
    FLOAT64,
    INT32,
    LANES,
    Builder,
    Value,
    call,
    convert,
    lanes_below,
    lanes_of,
    splat,
)

WORD = ir.IntType(64)
_VOID = ir.VoidType()


def pointer(builder: Builder, address: Value, item: Any, index: Value, to: Any = None) -> Value:
    """A pointer to the index-th `item` after `address`, typed as one to `to`."""
    at = builder.gep(builder.inttoptr(address, item.as_pointer()), [index])
    return builder.bitcast(at, (to or item).as_pointer())


def _masked(verb: str, item: Any) -> str:
    return f"llvm.masked.{verb}.v{LANES}{item.intrinsic_name}.p0"


def _read(builder: Builder, element: Element, address: Value, index: Value, count: Value) -> Value:
    """A vector in working precision. If `count` is not None, only that many lanes are read."""
    vector = lanes_of(element.stored)
    at = pointer(builder, address, element.stored, index, vector)
    if count is None:
        return element.decode(builder, builder.load(at, align=1))
    arguments = at, INT32(1), lanes_below(builder, count), vector(None)
    return element.decode(
        builder, call(builder, _masked("load", element.stored), vector, *arguments)
    )


def _write(
    builder: Builder, element: Element, address: Value, index: Value, count: Value, value: Value
) -> Value:
    value = element.encode(builder, convert(builder, value, element.working))
    at = pointer(builder, address, element.stored, index, value.type)
    if count is None:
        return builder.store(value, at, align=1)
    arguments = value, at, INT32(1), lanes_below(builder, count)
    return call(builder, _masked("store", element.stored), _VOID, *arguments)


def _whole_or_part(builder: Builder, count: Value, emit: Any) -> list[Value]:
    """`emit(None)` where a whole vector is left, else `emit(count)`: masks are slow."""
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


class Memory(types.Type):
    """`size` arrays that are loaded as vectors of `working`, held as `words` 64-bit integers."""

    size: int
    words: int
    working: Any

    def load(self, builder: Builder, words: list[Value], index: Value, count: Value) -> Any:
        raise NotImplementedError

    def store(
        self, builder: Builder, words: list[Value], index: Value, count: Value, values: list[Value]
    ) -> None:
        raise NotImplementedError


class Streams(Memory):
    """Full-size arrays of one type. An absent one reads as zeros, with no memory behind it."""

    alignment = 1  # of a whole store, in elements

    def __init__(self, element: str, present: tuple[bool, ...]) -> None:
        self.element, self.present = element, present
        self.size = self.words = len(present)
        self.working = types.float64 if element == "float64" else types.float32
        super().__init__(f"{type(self).__name__}({element}, {present})")

    def load(self, builder: Builder, words: list[Value], index: Value, count: Value) -> Any:
        element = ELEMENTS[self.element]
        zeros = lanes_of(element.working)(None)

        def emit(lanes: Value) -> list[Value]:
            return [
                _read(builder, element, address, index, lanes) if present else zeros
                for address, present in zip(words, self.present, strict=True)
            ]

        return _whole_or_part(builder, count, emit)

    def store(
        self, builder: Builder, words: list[Value], index: Value, count: Value, values: list[Value]
    ) -> None:
        def emit(lanes: Value) -> None:
            for address, value in zip(words, values, strict=True):
                _write(builder, ELEMENTS[self.element], address, index, lanes, value)

        _whole_or_part(builder, count, emit)


class Uncached(Streams):
    """Arrays too large for the cache. Stores go straight to memory, which saves reading each line
    first. That is fast for one row at a time, and one row needs its loads prefetched."""

    alignment = LANES
    AHEAD = 2048  # bytes

    def load(self, builder: Builder, words: list[Value], index: Value, count: Value) -> Any:
        for address in itertools.compress(words, self.present):
            ahead = builder.add(address, WORD(self.AHEAD))
            at = pointer(builder, ahead, ELEMENTS[self.element].stored, index, ir.IntType(8))
            call(builder, "llvm.prefetch.p0", _VOID, at, *map(INT32, (0, 3, 1)))  # read, keep, data
        return super().load(builder, words, index, count)

    def store(
        self, builder: Builder, words: list[Value], index: Value, count: Value, values: list[Value]
    ) -> None:
        if count is not None:
            return super().store(builder, words, index, count, values)
        element = ELEMENTS[self.element]
        for address, value in zip(words, values, strict=True):
            written = _write(builder, element, address, index, None, value)
            written.align = LANES * element.size
            written.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
        return None


class Table(Memory):
    """Workspace with `size` numbers for each channel or column, padded to whole vectors.

    The vectors that are used together lie together, so a loop needs one pointer for them all.
    Loads and stores are of whole vectors, at an index that LANES divides.
    """

    words = 1

    def __init__(self, working: Any, size: int) -> None:
        self.working, self.size = working, size
        super().__init__(f"Table({working}, {size})")

    def nbytes(self, length: int) -> int:
        """The room for `length` entries, in whole cache lines."""
        vectors = -(-length // LANES) * self.size
        return -(-vectors * LANES * self.working.bitwidth // 512) * 64

    def pointers(self, builder: Builder, address: Value, index: Value, whole: bool) -> list[Value]:
        """Where the numbers of one entry are, or the vectors that start with it."""
        item = ELEMENTS[self.working.name].stored
        lane = WORD(0) if whole else builder.and_(index, WORD(LANES - 1))
        first = builder.add(builder.mul(builder.sub(index, lane), WORD(self.size)), lane)
        places = (builder.add(first, WORD(row * LANES)) for row in range(self.size))
        return [pointer(builder, address, item, at, whole and lanes_of(item)) for at in places]

    def load(self, builder: Builder, words: list[Value], index: Value, count: Value) -> Any:
        return [builder.load(at, align=1) for at in self.pointers(builder, words[0], index, True)]

    def store(
        self, builder: Builder, words: list[Value], index: Value, count: Value, values: list[Value]
    ) -> None:
        for at, value in zip(self.pointers(builder, words[0], index, True), values, strict=True):
            builder.store(convert(builder, value, ELEMENTS[self.working.name].stored), at, align=1)


class Parameters(Memory):
    """Per-channel arrays, loaded as float64. Their types are data, so a new mix compiles nothing.

    The words are each array's address, then each one's index in KINDS. An absent array's kind is
    the number that it reads as.
    """

    KINDS = (*ELEMENTS, 0.0, 1.0)
    working = types.float64

    def __init__(self, size: int) -> None:
        self.size, self.words = size, 2 * size
        super().__init__(f"Parameters({size})")

    def load(self, builder: Builder, words: list[Value], index: Value, count: Value) -> Any:
        def read(
            builder: Builder, kind: str | float, address: Value, index: Value, count: Value
        ) -> Value:
            if isinstance(kind, float):
                return splat(builder, FLOAT64(kind))
            (vector,) = Streams(kind, (True,)).load(builder, [address], index, count)
            return convert(builder, vector, FLOAT64)

        return [
            self._by_kind(builder, read, lanes_of(FLOAT64), kind, address, index, count)
            for address, kind in zip(words, words[self.size :], strict=False)
        ]

    def store(
        self, builder: Builder, words: list[Value], index: Value, count: Value, values: list[Value]
    ) -> None:
        def write(
            builder: Builder,
            kind: str | float,
            address: Value,
            index: Value,
            count: Value,
            value: Value,
        ) -> None:
            if isinstance(kind, str):
                Streams(kind, (True,)).store(builder, [address], index, count, [value])

        for address, kind, value in zip(words, words[self.size :], values, strict=False):
            self._by_kind(builder, write, _VOID, kind, address, index, count, value)

    def _by_kind(self, builder: Builder, emit: Any, result: Any, *arguments: Value) -> Value:
        """Call a function that switches on its first argument. One copy serves all the arrays."""
        value = call(builder, f"numbn.{emit.__name__}_parameter", result, *arguments)
        function = value.callee
        if function.is_declaration:
            function.linkage = "linkonce_odr"
            function.attributes.add("noinline")
            entry = ir.IRBuilder(function.append_basic_block())
            blocks = [function.append_basic_block() for _ in self.KINDS]
            switch = entry.switch(function.args[0], blocks[-1])
            for number, (kind, block) in enumerate(zip(self.KINDS, blocks, strict=True)):
                switch.add_case(number, block)
                case = ir.IRBuilder(block)
                outcome = emit(case, kind, *function.args[1:])
                case.ret_void() if outcome is None else case.ret(outcome)
        return value


@register_model(Streams)
@register_model(Uncached)
@register_model(Table)
@register_model(Parameters)
class _MemoryModel(models.PrimitiveModel):
    def __init__(self, manager: Any, memory: Memory) -> None:
        super().__init__(manager, memory, ir.ArrayType(WORD, memory.words))
