"""The full-size arrays of a loop and its mask, as one cursor that moves through them together.

One load gives a tuple with a vector from each input, so a loop is the same code for one input or
five. All are bare addresses: nothing checks a bound.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..symbols import FLOAT64, Builder, Value, call, constant, convert
from .elements import ELEMENTS, whole_or_part
from .native import BYTE, INT32, WORD, emitted, keep_rolled, pointer, tuple_of
from .steps import Here, Kind, Member, held_as_words, kind
from .tiling import CACHE_LINE, PAGE
from .vectors import LANE_FLAGS, LANES, Vector, lanes_below, lanes_of, splat

_AHEAD = 2048  # bytes that an uncached loop prefetches


class Stream(NamedTuple):
    address: Any  # until a step enters, the word of the call that holds it
    pitch: Any  # bytes from row to row


class Cursor(NamedTuple):
    """The words of `Streams`."""

    inner: Any
    mask: Stream  # a byte for each position, or in the workspace 32 bits for each row
    bits: Any  # for the latter, the address of each column's bit
    inputs: list[Stream]  # without the absent ones
    outputs: list[Stream]

    def words(self) -> list[Any]:
        return [self.inner, *self.mask, self.bits, *itertools.chain(*self.inputs, *self.outputs)]


@held_as_words
class Streams(Kind):
    """An absent input reads as zeros, with no memory behind it.

    Uncached outputs go straight to memory, which saves reading each line first. That is fast for
    one row at a time, and one row needs its loads prefetched.
    """

    def __init__(
        self,
        element: str,
        present: tuple[bool, ...],
        outputs: int,
        mask: str,
        depth: int,
        is_uncached: bool,
    ) -> None:
        self.element, self.present, self.mask = element, present, mask
        self.depth, self.is_uncached = depth, is_uncached
        self.words = 4 + 2 * (sum(present) + outputs)
        super().__init__(
            f"Streams({element}, {present}, {outputs}, {mask}, {depth}, {is_uncached})"
        )

    @property
    def alignment(self) -> int:
        """Of an uncached store, in bytes."""
        return min(LANES * ELEMENTS[self.element].size, CACHE_LINE)

    def cursor(self, words: list[Value]) -> Cursor:
        inner, *mask, bits = words[:4]
        arrays, inputs = list(map(Stream, words[4::2], words[5::2])), sum(self.present)
        return Cursor(inner, Stream(*mask), bits, arrays[:inputs], arrays[inputs:])

    def enter(self, here: Here, words: list[Value]) -> list[Value]:
        builder, at = here.builder, self.cursor(words)
        channel = builder.mul(at.inner, WORD(ELEMENTS[self.element].size))
        skipped = builder.mul(here.place.first, channel)

        def found(streams: list[Stream]) -> list[Stream]:
            return [Stream(builder.add(here.array(word), skipped), step) for word, step in streams]

        word = at.mask.address
        mask = builder.add(here.place.call, word) if self.mask == "bits" else here.array(word)
        at = at._replace(mask=Stream(mask, at.mask.pitch))
        return at._replace(inputs=found(at.inputs), outputs=found(at.outputs)).words()

    def load(self, builder: Builder, words: list[Value], index: Value, count: Value = None) -> Any:
        element, inputs = ELEMENTS[self.element], self.cursor(words).inputs
        keep_rolled(builder)
        for address, _ in inputs * self.is_uncached:
            at = pointer(builder, builder.add(address, WORD(_AHEAD)), element.stored, index, BYTE)
            reading_data_to_keep = map(INT32, (0, 3, 1))
            call(builder, "llvm.prefetch.p0", ir.VoidType(), at, *reading_data_to_keep)

        def emit(lanes: Value) -> list[Value]:
            return [element.read(builder, address, index, lanes) for address, _ in inputs]

        read, zeros = iter(whole_or_part(builder, count, emit)), lanes_of(element.working)(None)
        return [next(read) if is_present else zeros for is_present in self.present]

    def store(
        self, builder: Builder, words: list[Value], index: Value, values: Any, count: Value = None
    ) -> None:
        def emit(lanes: Value) -> None:
            for (address, _), value in zip(self.cursor(words).outputs, values, strict=True):
                written = ELEMENTS[self.element].write(builder, address, index, value, lanes)
                if self.is_uncached and lanes is None:
                    written.align = self.alignment
                    written.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

        whole_or_part(builder, count, emit)

    @property
    def vectors(self) -> Any:
        return tuple_of(Vector(ELEMENTS[self.element].number), len(self.present))


def streams(
    element: str,
    present: Sequence[bool],
    cursor: Cursor,
    mask: str = "",
    depth: int = 1,
    is_uncached: bool = False,
) -> Member:
    """`mask` is "bytes", "bits", or empty if there is none."""
    form = element, tuple(present), len(cursor.outputs), mask, depth, is_uncached
    return Member(kind(Streams, *form), cursor.words())


@intrinsic
def deepest(typing: Any, streams: Streams) -> Any:
    """The most rows that a sweep takes together, as a constant.

    The loops are unrolled for that many, and leave early for fewer. The prefetcher follows each
    load instruction's stride, so one load that served all the rows would be up to twice as slow.
    """
    return emitted(types.intp, [streams], lambda *_: WORD(streams.depth))


@intrinsic
def moved(typing: Any, streams: Streams, rows: Any, positions: Any) -> Any:
    """The cursor some rows further down, and some positions further along."""

    def emit(builder: Builder, words: list[Value], rows: Value, positions: Value) -> list[Value]:
        def onward(stream: Stream, size: int) -> Stream:
            step = builder.add(builder.mul(rows, stream.pitch), builder.mul(positions, WORD(size)))
            return Stream(builder.add(stream.address, step), stream.pitch)

        at, size = streams.cursor(words), ELEMENTS[streams.element].size
        inputs, outputs = (
            [onward(each, size) for each in both] for both in (at.inputs, at.outputs)
        )
        return at._replace(mask=onward(at.mask, 1), inputs=inputs, outputs=outputs).words()

    return emitted(streams, [streams, types.intp, types.intp], emit)


@intrinsic
def load(typing: Any, streams: Streams, index: Any) -> Any:
    """The vector at `index` in each input."""
    return emitted(streams.vectors, [streams, types.intp], streams.load)


@intrinsic
def load_some(typing: Any, streams: Streams, index: Any, count: Any) -> Any:
    """Like `load`, where only `count` values are left."""
    return emitted(streams.vectors, [streams, types.intp, types.intp], streams.load)


@intrinsic
def store(typing: Any, streams: Streams, index: Any, values: Any) -> Any:
    return emitted(types.none, [streams, types.intp, values], streams.store)


@intrinsic
def store_some(typing: Any, streams: Streams, index: Any, values: Any, count: Any) -> Any:
    return emitted(types.none, [streams, types.intp, values, types.intp], streams.store)


@intrinsic
def sample(typing: Any, streams: Streams, index: Any) -> Any:
    """One value of the first input, as float64."""

    def emit(builder: Builder, words: list[Value], index: Value) -> list[Value]:
        element, address = ELEMENTS[streams.element], streams.cursor(words).inputs[0].address
        stored = builder.load(pointer(builder, address, element.stored, index), align=1)
        vector = element.decode(builder, splat(builder, stored))
        return [convert(builder, builder.extract_element(vector, INT32(0)), FLOAT64)]

    return emitted(tuple_of(types.float64, 1), [streams, types.intp], emit)


# Masks

_ALL = constant(lanes_of(ir.IntType(1)), 1)


def flags_at(builder: Builder, address: Value, index: Value, count: Value = None) -> Value:
    """Which of a vector of bytes are not 0. With a `count`, only that many are read."""
    vector = lanes_of(BYTE)
    at = pointer(builder, address, BYTE, index, vector)
    if count is None:
        found = builder.load(at, align=1)
    else:
        arguments = at, INT32(1), lanes_below(builder, count), vector(None)
        found = call(builder, f"llvm.masked.load.v{LANES}i8.p0", vector, *arguments)
    return builder.icmp_unsigned("!=", found, vector(None))


def as_bits(builder: Builder, flags: Value) -> Value:
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), WORD)


@intrinsic
def valid(typing: Any, streams: Streams, position: Any) -> Any:
    """The lanes that the mask lets count, of a whole vector at a position or a column."""

    def emit(builder: Builder, words: list[Value], position: Value) -> Value:
        at = streams.cursor(words)
        if streams.mask != "bits":
            return flags_at(builder, at.mask.address, position) if streams.mask else _ALL
        row = splat(builder, builder.load(pointer(builder, at.mask.address, INT32)))
        bits = builder.load(pointer(builder, at.bits, INT32, position, row.type), align=4)
        return builder.icmp_unsigned("!=", builder.and_(row, bits), row.type(None))

    return emitted(LANE_FLAGS, [streams, types.intp], emit)


@intrinsic
def valid_around(typing: Any, streams: Streams, position: Any, width: Any) -> Any:
    """`valid` for a planar vector that may pass the row's end. It goes on at the row's start."""

    def emit(builder: Builder, words: list[Value], position: Value, width: Value) -> Value:
        if not streams.mask:
            return _ALL
        address = streams.cursor(words).mask.address

        def smaller(first: Value, second: Value) -> Value:
            return builder.select(builder.icmp_signed("<", first, second), first, second)

        def bits(short: Value) -> list[Value]:
            if short is not None:
                found = as_bits(builder, flags_at(builder, address, WORD(0), short))
                return [builder.lshr(found, position)]
            start = smaller(position, builder.sub(width, WORD(LANES)))
            end, head = (
                as_bits(builder, flags_at(builder, address, at)) for at in (start, WORD(0))
            )
            left = smaller(builder.sub(width, position), WORD(LANES))
            end = builder.lshr(end, builder.sub(position, start))
            return [builder.or_(end, builder.shl(head, left))]

        (found,) = whole_or_part(builder, width, bits)
        return builder.bitcast(builder.trunc(found, ir.IntType(LANES)), _ALL.type)

    return emitted(LANE_FLAGS, [streams, types.intp, types.intp], emit)


# Writing past the cache


@intrinsic
def can_store(typing: Any, streams: Streams) -> Any:
    """Uncached outputs must be aligned alike. Nor is it fast if one is an input, whose lines are
    in the cache already, or if two compete for their places in it."""

    def emit(builder: Builder, words: list[Value]) -> Value:
        at, fits = streams.cursor(words), ir.IntType(1)(1)
        if not streams.is_uncached:
            return fits

        def apart(first: Value, second: Value, period: int) -> Value:
            distance = builder.and_(builder.sub(first, second), WORD(period - 1))
            return builder.icmp_unsigned("!=", distance, WORD(0))

        first, *others = outputs = [address for address, _ in at.outputs]
        flaws = [apart(first, WORD(0), ELEMENTS[streams.element].size)]
        for other in others:
            flaws += apart(first, other, CACHE_LINE), builder.not_(apart(first, other, PAGE))
        for output, (source, _) in itertools.product(outputs, at.inputs):
            flaws.append(builder.icmp_unsigned("==", output, source))
        for flaw in flaws:
            fits = builder.and_(fits, builder.not_(flaw))
        return fits

    return emitted(types.boolean, [streams], emit)


@intrinsic
def until_aligned(typing: Any, streams: Streams, index: Any) -> Any:
    """How far it is from `index` to where a whole vector may be stored."""

    def emit(builder: Builder, words: list[Value], index: Value) -> Value:
        if not streams.is_uncached:
            return WORD(0)
        size = ELEMENTS[streams.element].size
        start = builder.add(
            builder.udiv(streams.cursor(words).outputs[0].address, WORD(size)), index
        )
        return builder.and_(builder.neg(start), WORD(streams.alignment // size - 1))

    return emitted(types.intp, [streams, types.intp], emit)


@intrinsic
def finish(typing: Any, streams: Streams) -> Any:
    """Wait for uncached stores, which other threads might otherwise see late."""
    return emitted(
        types.none, [streams], lambda builder, _: streams.is_uncached and builder.fence("seq_cst")
    )
