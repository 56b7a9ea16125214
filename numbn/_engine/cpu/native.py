"""What the compiled code around a kernel needs: raw memory, C calls, and a quick way in."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from ..caching import cached
from .memory import WORD, pointer
from .vectors import Builder, Value


def builtin(function: Callable[..., Any], signature: Any, **options: Any) -> Callable[..., Any]:
    """`function`, compiled for one signature and called with no dispatch on types."""
    jit = functools.partial(njit, signature, no_cfunc_wrapper=True)
    return cached(jit, function, function.__name__, **options).get_overload(signature)


@intrinsic
def peek(typing: Any, address: Any) -> Any:
    """The 64 bits at an address."""

    def emit(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        return builder.load(pointer(builder, values[0], WORD, WORD(0)))

    return types.int64(types.int64), emit


@intrinsic
def on_the_stack(typing: Any, value: Any) -> Any:
    """The address of a copy of a value, good until the caller returns."""

    def emit(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, values[0]), WORD)

    return types.int64(value), emit


@intrinsic
def call_at(typing: Any, address: Any, words: Any) -> Any:
    """Call the C function at an address with a tuple of integers."""

    def emit(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        prototype = ir.FunctionType(ir.VoidType(), [WORD] * len(words))
        function = builder.inttoptr(values[0], prototype.as_pointer())
        builder.call(function, cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.none(types.int64, types.UniTuple(types.int64, len(words))), emit
