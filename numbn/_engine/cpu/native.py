"""What compiled code needs around its loops: raw memory, C calls, and a quick way in."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from ..caching import cached
from ..symbols import Builder, Value

Address = int
WORD, INT32, BYTE = ir.IntType(64), ir.IntType(32), ir.IntType(8)

# These skip work that code without arrays has no use for, and shorten a first call.
_LEAN = {"error_model": "numpy", "no_rewrites": True, "_nrt": False}
inline = register_jitable(forceinline=True, no_cfunc_wrapper=True, **_LEAN)


def builtin(function: Callable[..., Any], signature: Any, **options: Any) -> Callable[..., Any]:
    """`function`, compiled for one signature and called from Python with no dispatch on types."""
    jit = functools.partial(njit, signature, no_cfunc_wrapper=True)
    return cached(jit, function, "", **_LEAN, **options).get_overload(signature)


def c_function(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """`function`, compiled for `call_at` its `.address`."""
    return cached(functools.partial(cfunc, signature), function, signature, **_LEAN | options)


def pointer(builder: Builder, address: Value, item: Any, index: Any = 0, to: Any = None) -> Value:
    """A pointer to the index-th `item` after `address`, typed as one to `to`."""
    index = WORD(index) if isinstance(index, int) else index
    at = builder.gep(builder.inttoptr(address, item.as_pointer()), [index])
    return builder.bitcast(at, (to or item).as_pointer())


def tuple_of(member: Any, size: int) -> Any:
    return types.BaseTuple.from_types([member] * size)


def words_of(record: Any) -> Any:
    """The Numba type of a named tuple of integers."""
    return types.NamedUniTuple(types.int64, len(record._fields), record)


def emitted(result: Any, arguments: Sequence[Any], emit: Callable[..., Any]) -> Any:
    """What `@intrinsic` returns, for an `emit(builder, ...)` that takes and gives lists for
    tuples, and None for no result."""

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        def unpacked(value: Value) -> Any:
            is_tuple = isinstance(value.type, ir.Aggregate)
            return cgutils.unpack_tuple(builder, value) if is_tuple else value

        outcome = emit(builder, *map(unpacked, values))
        if isinstance(outcome, list):
            return packed(builder, context.get_value_type(result), outcome)
        return context.get_dummy_value() if result is types.none else outcome

    return result(*arguments), generate


def packed(builder: Builder, kind: Any, members: Sequence[Any]) -> Value:
    """An aggregate, from nested lists."""
    whole = kind(ir.Undefined)
    for position, (inner, member) in enumerate(zip(kind.elements, members, strict=True)):
        value = packed(builder, inner, member) if isinstance(member, list) else member
        whole = builder.insert_value(whole, value, position)
    return whole


@intrinsic
def peek(typing: Any, address: Any) -> Any:
    """The 64 bits at an address."""
    return emitted(
        types.int64, [types.int64], lambda builder, at: builder.load(pointer(builder, at, WORD))
    )


@intrinsic
def poke(typing: Any, address: Any, value: Any) -> Any:
    """Store a number, or a tuple of them."""

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        builder.store(values[1], pointer(builder, values[0], values[1].type), align=1)
        return context.get_dummy_value()

    return types.none(types.int64, value), generate


@intrinsic
def record_at(typing: Any, record: Any, address: Any, index: Any) -> Any:
    """One of an array of named tuples of integers."""
    result = words_of(record.instance_class)

    def emit(builder: Builder, _: Value, address: Value, index: Value) -> Value:
        return builder.load(pointer(builder, address, ir.ArrayType(WORD, len(result)), index))

    return emitted(result, [record, types.int64, types.int64], emit)


@intrinsic
def on_the_stack(typing: Any, value: Any) -> Any:
    """The address of a copy of a value, good until the caller returns."""

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, values[0]), WORD)

    return types.int64(value), generate


@intrinsic
def call_at(typing: Any, address: Any, words: Any) -> Any:
    """Call the C function at an address with a tuple of integers. It may return one."""

    def emit(builder: Builder, address: Value, words: list[Value]) -> Value:
        prototype = ir.FunctionType(WORD, [WORD] * len(words))
        return builder.call(builder.inttoptr(address, prototype.as_pointer()), words)

    return emitted(types.int64, [types.int64, tuple_of(types.int64, len(words))], emit)


def keep_rolled(builder: Builder) -> None:
    """Keep LLVM from unrolling the loop around this. For a few turns, that only costs time."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
