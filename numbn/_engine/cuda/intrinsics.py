"""The kernels' primitives, as LLVM and inline PTX. No other module writes either.

Values live in nested tuples, whose lengths are known when compiling, so every loop over one is
unrolled and every member is a register.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.cudaimpl import lower_constant
from numba.cuda.extending import core_models, intrinsic, register_model, typeof_impl
from numba.extending import register_jitable

from ..maths import Routine
from ..symbols import evaluate
from .signatures import STORAGE, several

# A part of a kernel. It is always inlined, and cannot raise.
device_function = register_jitable(forceinline=True, error_model="numpy")

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_F32, _F64 = ir.FloatType(), ir.DoubleType()
_REGISTER = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
_SHARED = 3  # NVVM's address space


def _ptx(
    builder: Any, text: str, results: Sequence[Any], operands: Sequence[Any], pure: bool = False
) -> list[Any]:
    """Inline PTX. Unless it is pure, it stays in order with every other access to memory."""
    constraints = [f"={_REGISTER[str(result)]}" for result in results]
    constraints += [_REGISTER[str(operand.type)] for operand in operands]
    constraints += [] if pure else ["~{memory}"]
    returned = ir.LiteralStructType(results) if results[1:] else (*results, ir.VoidType())[0]
    kind = ir.FunctionType(returned, [operand.type for operand in operands])
    value = builder.asm(kind, text, ",".join(constraints), operands, not pure)
    return _members(builder, value) if results[1:] else [value]


def _members(builder: Any, value: Any) -> list[Any]:
    return [builder.extract_value(value, at) for at in range(len(value.type.elements))]


def _tuple(context: Any, builder: Any, kind: Any, members: Sequence[Any]) -> Any:
    """A tuple of type `kind`, from nested lists."""
    if not isinstance(members, list):
        return members
    inner = [_tuple(context, builder, *pair) for pair in zip(kind, members, strict=True)]
    return context.make_tuple(builder, kind, inner)


def _deep(builder: Any, leaf: Callable[..., Any], *values: Any) -> Any:
    """`leaf` on the corresponding numbers of nested tuples, as nested lists."""
    if not isinstance(values[0].type, ir.Aggregate):
        return leaf(*values)
    columns = zip(*[_members(builder, value) for value in values], strict=True)
    return [_deep(builder, leaf, *column) for column in columns]


# Formulas


class _RoutineType(types.Dummy):
    def __init__(self, routine: Routine) -> None:
        self.routine = routine
        super().__init__(f"Routine({routine.name})")


register_model(_RoutineType)(core_models.OpaqueModel)
typeof_impl.register(Routine)(lambda routine, _: _RoutineType(routine))
lower_constant(_RoutineType)(lambda context, *_: context.get_dummy_value())


@intrinsic
def run(_: Any, routine: Any, *groups: Any) -> Any:
    """A routine's results, in the widest precision of its arguments."""
    is_single = {each for group in groups for each in group} == {types.float32}
    number = types.float32 if is_single else types.float64
    result = several(number, len(routine.routine.gives))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values = [
            [
                context.cast(builder, *pair, number)
                for pair in zip(_members(builder, group), kinds, strict=True)
            ]
            for group, kinds in zip(_members(builder, arguments[1]), groups, strict=True)
        ]
        found = evaluate(builder, routine.routine, values, _F32 if is_single else _F64)
        return context.make_tuple(builder, result, found)

    return result(routine, types.StarArgTuple.from_types(groups)), generate


# Tuples


@intrinsic
def each(typing: Any, function: Any, common: Any, *sequences: Any) -> Any:
    """`map` over tuples, with some leading arguments in `common`."""
    rows = [(*common, *row) for row in zip(*sequences, strict=True)]
    calls = [
        typing.resolve_function_type(function, tuple(map(types.unliteral, row)), {}) for row in rows
    ]
    result = types.BaseTuple.from_types([call.return_type for call in calls])

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        shared = _members(builder, arguments[1])
        columns = [_members(builder, column) for column in _members(builder, arguments[2])]
        answers = []
        for row, call, own in zip(rows, calls, zip(*columns, strict=True), strict=True):
            triples = zip([*shared, *own], row, call.args, strict=True)
            cast = [context.cast(builder, *triple) for triple in triples]
            answers.append(context.get_function(function, call)(builder, cast))
        return context.make_tuple(builder, result, answers)

    return result(function, common, types.StarArgTuple.from_types(sequences)), generate


@intrinsic
def pick(_: Any, values: Any, position: Any) -> Any:
    """`values[position]` would be able to raise, which is a way out that passes no barrier."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        chosen, *others = _members(builder, arguments[0])
        for at, other in enumerate(others, 1):
            chosen = builder.select(
                builder.icmp_signed("==", arguments[1], _I64(at)), other, chosen
            )
        return chosen

    return values[0](values, types.int64), generate


def _memberwise(instruction: str, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        members = _deep(builder, getattr(builder, instruction), *arguments)
        return _tuple(context, builder, left, members)

    return (left(left, right), generate) if left == right else None


@intrinsic
def plus(_: Any, left: Any, right: Any) -> Any:
    return _memberwise("fadd", left, right)


@intrinsic
def minus(_: Any, left: Any, right: Any) -> Any:
    return _memberwise("fsub", left, right)


@intrinsic
def total(_: Any, values: Any) -> Any:
    """The pairwise sum of a tuple's members, which may be tuples themselves."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        def pairwise(members: list[Any]) -> Any:
            if not (half := len(members) // 2):
                return members[0]
            sums = _deep(builder, builder.fadd, pairwise(members[:half]), pairwise(members[half:]))
            return _tuple(context, builder, values[0], sums)

        return pairwise(_members(builder, arguments[0]))

    return values[0](values), generate


@intrinsic
def divide(_: Any, dividend: Any, divisor: Any) -> Any:
    """Unsigned, and so without the corrections that Python's `divmod` needs."""
    result = several(types.int64, 2)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        quotient = builder.udiv(*arguments)
        remainder = builder.sub(arguments[0], builder.mul(quotient, arguments[1]))
        return context.make_tuple(builder, result, [quotient, remainder])

    return result(types.int64, types.int64), generate


# Global memory


def _decode(builder: Any, storage: Any, bits: Any) -> Any:
    if storage == STORAGE["float16"]:
        return _ptx(builder, "cvt.f32.f16 $0, $1;", [_F32], [bits], pure=True)[0]
    if storage == STORAGE["bfloat16"]:
        bits = builder.shl(builder.zext(bits, _I32), _I32(16))
    return builder.bitcast(bits, _F64 if bits.type == _I64 else _F32)


def _encode(builder: Any, storage: Any, value: Any) -> Any:
    if storage == STORAGE["float16"]:
        return _ptx(builder, "cvt.rn.f16.f32 $0, $1;", [_I16], [value], pure=True)[0]
    bits = builder.bitcast(value, _I64 if value.type == _F64 else _I32)
    if storage != STORAGE["bfloat16"]:
        return bits
    # To nearest, ties to even. Cards before sm_80 have no instruction for it.
    is_odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), is_odd), _I32(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.select(is_nan, _I16(0x7FFF), builder.trunc(rounded, _I16))


class _Access:
    """One predicated load or store of `lanes` adjacent elements, which fill whole registers."""

    def __init__(self, storage: Any, lanes: int) -> None:
        self.element = ir.IntType(storage.bitwidth)
        self.word = _I32 if self.element == _I16 and lanes > 1 else self.element
        self.per_word = self.word.width // self.element.width
        self.words = lanes // self.per_word
        self.suffix = f"{f'.v{self.words}' * (self.words > 1)}.b{self.word.width}"
        self.registers = "{" + ", ".join(f"${at}" for at in range(self.words)) + "}"
        self.address = f"[${self.words}]"

    def guarded(self, setup: str, instruction: str) -> str:
        test = f"setp.ne.b32 wanted, ${self.words + 1}, 0;"
        return f"{{ .reg .pred wanted; {test} {setup} @wanted {instruction}; }}"

    def place(self, builder: Any, pointer: Any, index: Any) -> list[Any]:
        """The address, and whether to go there."""
        base = builder.ptrtoint(pointer, _I64)
        exists = builder.icmp_unsigned("!=", base, _I64(0))
        wanted = builder.and_(exists, builder.icmp_signed(">=", index, _I64(0)))
        offset = builder.mul(index, _I64(self.element.width // 8))
        return [builder.add(base, offset), builder.zext(wanted, _I32)]

    def load(self, builder: Any, pointer: Any, index: Any) -> list[Any]:
        zeros = " ".join(f"mov.b{self.word.width} ${at}, 0;" for at in range(self.words))
        text = self.guarded(zeros, f"ld.global{self.suffix} {self.registers}, {self.address}")
        words = _ptx(builder, text, [self.word] * self.words, self.place(builder, pointer, index))
        if self.per_word == 1:
            return words
        halves = [half for word in words for half in (word, builder.lshr(word, _I32(16)))]
        return [builder.trunc(half, _I16) for half in halves]

    def store(self, builder: Any, pointer: Any, index: Any, elements: list[Any]) -> None:
        if self.per_word == 2:
            wide = [builder.zext(element, _I32) for element in elements]
            pairs = zip(wide[::2], wide[1::2], strict=True)
            elements = [builder.or_(low, builder.shl(high, _I32(16))) for low, high in pairs]
        text = self.guarded("", f"st.global{self.suffix} {self.address}, {self.registers}")
        _ptx(builder, text, [], [*elements, *self.place(builder, pointer, index)])


def _working(storage: Any) -> Any:
    return types.float64 if storage == types.float64 else types.float32


@intrinsic
def load(_: Any, pointers: Any, indexes: Any, lanes: Any) -> Any:
    """values[index][lane][pointer], in working precision. Zeros stand for what a null pointer or a
    negative index would read."""
    storage = pointers.dtype.dtype
    result = several(several(several(_working(storage), len(pointers)), len(lanes)), len(indexes))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        access, arrays = _Access(storage, len(lanes)), _members(builder, arguments[0])
        # Every load is issued before any is used, so that they are all in flight together.
        packs = [
            [access.load(builder, array, index) for array in arrays]
            for index in _members(builder, arguments[1])
        ]
        values = [
            [[_decode(builder, storage, bits) for bits in lane] for lane in zip(*pack, strict=True)]
            for pack in packs
        ]
        return _tuple(context, builder, result, values)

    return result(pointers, several(types.int64, len(indexes)), lanes), generate


@intrinsic
def store(_: Any, pointers: Any, index: Any, pack: Any) -> Any:
    """Write pack[lane][pointer], except at a null pointer or a negative index."""
    storage = pointers.dtype.dtype

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        access = _Access(storage, len(pack))
        lanes = _deep(builder, lambda value: _encode(builder, storage, value), arguments[2])
        for at, array in enumerate(_members(builder, arguments[0])):
            access.store(builder, array, arguments[1], [lane[at] for lane in lanes])
        return context.get_dummy_value()

    values = several(several(_working(storage), len(pointers)), len(pack))
    return types.none(pointers, types.int64, values), generate


@intrinsic
def flag(_: Any, flags: Any, index: Any) -> Any:
    """Whether that byte is set. At a negative index none is."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        access = _Access(types.uint8, 1)
        text = access.guarded("mov.b32 $0, 0;", f"ld.global.u8 $0, {access.address}")
        (byte,) = _ptx(builder, text, [_I32], access.place(builder, *arguments))
        return builder.icmp_unsigned("!=", byte, _I32(0))

    return types.boolean(flags, types.int64), generate


@intrinsic
def views(_: Any, pointer: Any) -> Any:
    """The same address, as a pointer to each type of STORAGE."""
    result = types.Tuple([types.CPointer(storage) for storage in STORAGE.values()])

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        cast = [builder.bitcast(arguments[0], context.get_value_type(kind)) for kind in result]
        return context.make_tuple(builder, result, cast)

    return result(pointer), generate


# Shared memory holds tables of rows. A table begins at the byte `start`.


def _cells(builder: Any, start: Any, row: Any, like: Any) -> list[Any]:
    """Pointers to the members of a row that has the type of the tuple `like`."""
    kind = like.type
    if (memory := builder.module.globals.get("numbn_shared")) is None:
        bytes_ = ir.ArrayType(ir.IntType(8), 0)
        memory = ir.GlobalVariable(builder.module, bytes_, "numbn_shared", _SHARED)
        memory.linkage, memory.align = "external", 16
    table = builder.gep(memory, [_I32(0), builder.trunc(start, _I32)])
    table = builder.bitcast(table, kind.element.as_pointer(_SHARED))
    first = builder.mul(builder.trunc(row, _I32), _I32(kind.count))
    return [builder.gep(table, [builder.add(first, _I32(at))]) for at in range(kind.count)]


@intrinsic
def put_shared(_: Any, start: Any, row: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        cells = _cells(builder, *arguments)
        for cell, value in zip(cells, _members(builder, arguments[2]), strict=True):
            builder.store(value, cell)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, values), generate


@intrinsic
def get_shared(_: Any, start: Any, row: Any, like: Any) -> Any:
    """A row that has the length and the type of the tuple `like`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        cells = _cells(builder, *arguments)
        return context.make_tuple(builder, like, [builder.load(cell) for cell in cells])

    return like(types.int64, types.int64, like), generate


# Counters, which all the blocks of a grid share


@intrinsic
def increment(_: Any, counters: Any, index: Any) -> Any:
    """Add 1 atomically, and return the count before that."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        address = builder.ptrtoint(builder.gep(arguments[0], arguments[1:]), _I64)
        return _ptx(builder, "atom.global.add.u32 $0, [$1], 1;", [_I32], [address])[0]

    return types.int32(counters, types.int64), generate


@intrinsic
def poll(_: Any, counters: Any, index: Any) -> Any:
    """The count as it is now, and not as a cache has it."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        address = builder.ptrtoint(builder.gep(arguments[0], arguments[1:]), _I64)
        return _ptx(builder, "ld.volatile.global.u32 $0, [$1];", [_I32], [address])[0]

    return types.int32(counters, types.int64), generate


@cuda.jit(device=True, inline="always")
def fence() -> None:
    cuda.threadfence()


# Threads


@intrinsic
def shuffle_down(_: Any, values: Any, distance: Any) -> Any:
    """The values of the thread `distance` further along the warp, or past its end one's own."""
    text = "shfl.sync.down.b32 $0, $1, $2, 31, 0xffffffff;"
    if values.dtype == types.float64:
        text = (
            "{ .reg .b32 low, high; mov.b64 {low, high}, $1; "
            "shfl.sync.down.b32 low, low, $2, 31, 0xffffffff; "
            "shfl.sync.down.b32 high, high, $2, 31, 0xffffffff; mov.b64 $0, {low, high}; }"
        )

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        moved = [
            _ptx(builder, text, [value.type], [value, arguments[1]])[0]
            for value in _members(builder, arguments[0])
        ]
        return context.make_tuple(builder, values, moved)

    return values(values, types.int32), generate


@cuda.jit(device=True, inline="always")
def any_in_block(condition: bool) -> bool:
    """Whether it holds for some thread. This is also a barrier."""
    return cuda.syncthreads_or(types.int32(condition)) != 0


@cuda.jit(device=True, inline="always")
def barrier() -> None:
    cuda.syncthreads()


@cuda.jit(device=True, inline="always")
def thread_in_block() -> tuple[int, int]:
    return types.int64(cuda.threadIdx.x), types.int64(cuda.blockDim.x)


@cuda.jit(device=True, inline="always")
def block_in_grid() -> tuple[int, int]:
    return types.int64(cuda.blockIdx.x), types.int64(cuda.gridDim.x)
