"""What a step of a kernel is told.

A step is a small compiled function of two pointers: to its own record, a named tuple that stays the
same from call to call, and to the `Place` where it is to work. Python fills the record with
`Member`s and integers. It is compiled for the members' types alone, so any operation that fills it
with the same types shares it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ..maths import Routine
from ..symbols import FLOAT64, Builder, Value, convert, evaluate
from .elements import ELEMENTS
from .native import WORD, Address, c_function, emitted, packed, pointer, tuple_of, words_of
from .vectors import Vector, lanes_of, splat

GO_ON, ENOUGH = 0, 1  # what a step returns. ENOUGH skips the rest of its stage for this chunk


class Place(NamedTuple):
    """The first four are the homes that an offset may count from."""

    zero: Address
    call: Address  # the workspace, which starts with the settings and the arrays' addresses
    scratch: Address  # the thread's part of it
    tables: Address  # the group's part of it
    first: int  # channel of the group
    channels: int
    chunk: int


ANYWHERE, CALL, SCRATCH, TABLES = range(4)


class Spot(NamedTuple):
    """Where something lies, wherever the place is."""

    home: int
    offset: int
    chunk_pitch: int = 0  # not 0 if each chunk has its own


class Here:
    """The `Place`, while code is generated."""

    def __init__(self, builder: Builder, place: Value) -> None:
        self.builder, self._address = builder, builder.ptrtoint(place, WORD)
        self.place = Place(*cgutils.unpack_tuple(builder, builder.load(place)))

    def word(self, address: Any, index: Value, kind: Any = WORD) -> Value:
        return self.builder.load(pointer(self.builder, address, kind, index))

    def locate(self, home: Value, offset: Value, chunk_pitch: Value) -> Value:
        start = self.builder.add(self.word(self._address, home), offset)
        return self.builder.add(start, self.builder.mul(chunk_pitch, self.place.chunk))

    def array(self, word: Value) -> Value:
        """The address of the array that the call keeps in this word."""
        return self.word(self.place.call, word)


class Kind(types.Type):
    """The type of a member, which is held as some 64-bit words."""

    words: int

    @property
    def entered(self) -> Any:
        """The type that the step sees it as."""
        return self

    def enter(self, here: Here, words: list[Value]) -> Any:
        return words


def held_as_words(kind: Any) -> Any:
    @register_model(kind)
    class Model(models.PrimitiveModel):
        def __init__(self, manager: Any, member: Kind) -> None:
            super().__init__(manager, member, ir.ArrayType(WORD, member.words))

    return kind


class Member(NamedTuple):
    kind: Any
    words: Sequence[int] = ()


Field = Any  # a Member, for a field that is annotated with what the step finds there


@intrinsic
def enter(typing: Any, record: Any, place: Any) -> Any:
    """The record, with everything in it found at this place."""
    kinds = list(record.dtype)
    entered = [kind.entered if isinstance(kind, Kind) else kind for kind in kinds]
    result = types.BaseTuple.from_types(entered, record.dtype.instance_class)

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        here, members = Here(builder, values[1]), []
        for kind, value in zip(
            kinds, cgutils.unpack_tuple(builder, builder.load(values[0])), strict=True
        ):
            is_found = isinstance(kind, Kind)
            members.append(
                kind.enter(here, cgutils.unpack_tuple(builder, value)) if is_found else value
            )
        return packed(builder, context.get_value_type(result), members)

    return result(record, place), generate


@held_as_words
class _Records(Kind):
    words = len(Spot._fields)

    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"Records({record.__name__})")

    @property
    def entered(self) -> Any:
        return types.CPointer(words_of(self.record))

    def enter(self, here: Here, words: list[Value]) -> Value:
        layout = ir.ArrayType(WORD, len(self.record._fields))
        return pointer(here.builder, here.locate(*words), layout)


@held_as_words
class _Address(Kind):
    words, entered = len(Spot._fields), types.int64

    def enter(self, here: Here, words: list[Value]) -> Value:
        return here.locate(*words)


@held_as_words
class _Array(Kind):
    words, entered = 1, types.int64

    def enter(self, here: Here, words: list[Value]) -> Value:
        return here.array(*words)


@held_as_words
class _Settings(Kind):
    def __init__(self, working: str, words: int) -> None:
        self.working, self.words = working, words
        super().__init__(f"Settings({working}, {words})")

    @property
    def entered(self) -> Any:
        return tuple_of(Vector(ELEMENTS[self.working].number), self.words)

    def enter(self, here: Here, words: list[Value]) -> list[Value]:
        builder, working = here.builder, ELEMENTS[self.working].working
        numbers = [here.word(here.place.call, word, FLOAT64) for word in words]
        return [splat(builder, convert(builder, number, working)) for number in numbers]


@held_as_words
class _Routine(Kind):
    words = 0

    def __init__(self, routine: Routine) -> None:
        self.routine = routine
        super().__init__(f"Routine({routine.name})")


@functools.cache
def kind(cls: Any, *arguments: Any) -> Any:
    """Making one of Numba's types is slow, even if it has been made before."""
    return cls(*arguments)


def records(record: Any, spot: Spot) -> Field:
    """An array of named tuples of integers."""
    return Member(kind(_Records, record), spot)


def address(spot: Spot) -> Field:
    return Member(kind(_Address, "Address"), spot)


def array(word: int) -> Field:
    """The address of one of the call's arrays."""
    return Member(kind(_Array, "Array"), [word])


def settings(working: str, positions: Sequence[int]) -> Member:
    """Some of the call's settings, each in every lane of a vector."""
    return Member(kind(_Settings, working, len(positions)), positions)


def routine(routine: Routine) -> Member:
    """Something to `run`."""
    return Member(kind(_Routine, routine))


@intrinsic
def run(typing: Any, routine: Any, *groups: Any) -> Any:
    """Evaluate a routine on tuples of vectors."""
    vector = next((member for group in groups for member in group), Vector(types.float64))

    def emit(builder: Builder, _: Any, groups: list[Value]) -> list[Value]:
        values = [cgutils.unpack_tuple(builder, group) for group in groups]
        return evaluate(
            builder, routine.routine, values, lanes_of(ELEMENTS[vector.element.name].working)
        )

    result = tuple_of(vector, len(routine.routine.gives))
    return emitted(result, [routine, types.StarArgTuple.from_types(groups)], emit)


class Step(NamedTuple):
    kernel: Any
    words: list[int]  # its record


@functools.cache
def _compiled(function: Callable[..., int], record: Any, kinds: tuple[Any, ...]) -> Any:
    pointers = types.BaseTuple.from_types(kinds, record), words_of(Place)
    return c_function(function, types.int64(*map(types.CPointer, pointers)))


def step(function: Callable[..., int], record: Any) -> Step:
    """Compile a function for a record, unless that has been done."""
    members = [each if isinstance(each, Member) else Member(types.int64, [each]) for each in record]
    fields: Any = type(record)
    kernel = _compiled(function, fields, tuple(member.kind for member in members))
    return Step(kernel, [word for member in members for word in member.words])
