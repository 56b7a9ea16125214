"""What the arguments must be in compiled code. Types are checked while compiling."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload

from .._engine import checks
from .._engine.maths import Operation, Role
from .layouts import member, njit

_FLOATS = types.float32, types.float64


def types_fit(operation: Operation, present: Mapping[str, Any]) -> None:
    try:
        checks.required(operation, present)
    except TypeError as error:
        raise TypingError(str(error)) from None
    for name, kind in present.items():
        dtype = kind.dtype if isinstance(kind, types.Array) else None
        if name == "mask":
            if not isinstance(dtype, types.Boolean | types.Integer):
                raise TypingError(f"mask is {kind}; it must be an array of booleans or integers")
        elif dtype not in _FLOATS:
            raise TypingError(
                f"{name} is {kind}; in @njit code it must be a float32 or float64 array"
            )
        elif operation.roles[name] is Role.FULL_SIZE and dtype != present["x"].dtype:
            raise TypingError(f"{name} has type {dtype}, but x has type {present['x'].dtype}")
        if name in operation.written and not kind.mutable:
            raise TypingError(f"{name} is read-only, but it is written in place")


def channel_rank(operation: Operation, present: Mapping[str, Any], channel_axis: Any) -> int:
    """How many channel axes there are."""
    if channel_axis == types.none:
        examples = {name: np.empty([0] * kind.ndim) for name, kind in present.items()}
        return checks.default_rank(operation, examples)
    members = channel_axis if isinstance(channel_axis, types.BaseTuple) else [channel_axis]
    if not all(isinstance(each, types.Integer) for each in members):
        raise TypingError(
            f"channel_axis is {channel_axis}; it must be an integer or a tuple of them"
        )
    return len(members)


def kept_axes(channel_axis: Any, ndim: int, rank: int) -> int:
    """The channel axes, as an integer with a bit for each."""
    raise NotImplementedError("this is for compiled code")


@overload(kept_axes, strict=False)
def _(channel_axis: Any, ndim: Any, rank: Any) -> Any:
    def default(channel_axis: None, ndim: int, rank: int) -> int:
        kept = 0
        for axis in range(1, 1 + rank):
            kept = _with_axis(kept, axis, ndim)
        return kept

    def several(channel_axis: tuple[int, ...], ndim: int, rank: int) -> int:
        kept = 0
        for at in range(rank):
            kept = _with_axis(kept, member(at, channel_axis), ndim)
        return kept

    if isinstance(channel_axis, types.Integer):
        return lambda channel_axis, ndim, rank: _with_axis(0, channel_axis, ndim)
    return default if channel_axis == types.none else several


@njit
def _with_axis(kept: int, axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError("channel_axis is out of range for x")
    bit = 1 << (axis + ndim if axis < 0 else axis)
    if kept & bit:
        raise ValueError("channel_axis names an axis twice")
    return kept | bit


def _refuse_if(context: Any, builder: Any, condition: Any, message: str) -> None:
    with builder.if_then(condition, likely=False):
        context.call_conv.return_user_exc(builder, ValueError, (message,))


def shapes_fit(operation: Operation, present: Mapping[str, Any]) -> Any:
    """An intrinsic `(arrays, shape, channel_shape)` that raises unless each array has its own."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays, *shapes = (cgutils.unpack_tuple(builder, value) for value in values)
        for name, kind, value in zip(present, signature.args[0], arrays, strict=True):
            if (role := operation.roles[name]) is Role.OTHER:
                continue
            own = cgutils.unpack_tuple(
                builder, context.make_array(kind)(context, builder, value).shape
            )
            wanted = shapes[role is not Role.FULL_SIZE]
            differs = ir.IntType(1)(len(own) != len(wanted))
            for sizes in zip(own, wanted, strict=False):
                differs = builder.or_(differs, builder.icmp_signed("!=", *sizes))
            what = "shape" if role is Role.FULL_SIZE else "channel shape"
            subject = "stats." * (role is Role.STATISTIC) + name
            _refuse_if(context, builder, differs, f"{subject} does not have the {what} of x")
        return context.get_dummy_value()

    return intrinsic(lambda _, arrays, shape, other: (types.none(arrays, shape, other), generate))


def are_separate(operation: Operation) -> Any:
    """An intrinsic `(inputs, outputs, given)` on dense arrays that raises if one which is written
    overlaps another, unless it is `out` and the very input that the operation can replace."""
    outputs = ["out" if operation.in_place else "", *[""] * len(operation.outputs)]
    groups = operation.inputs, outputs, operation.given + operation.updated

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        spans = {}
        for names, kinds, group in zip(groups, signature.args, values, strict=True):
            for name, kind, value in zip(
                names, kinds, cgutils.unpack_tuple(builder, group), strict=False
            ):
                if name and kind != types.none:
                    array = context.make_array(kind)(context, builder, value)
                    start = builder.ptrtoint(array.data, cgutils.intp_t)
                    spans[name] = (
                        start,
                        builder.add(start, builder.mul(array.nitems, array.itemsize)),
                    )

        for name, other in itertools.product(operation.written, spans):
            if name in spans and name != other:
                (start, stop), (other_start, other_stop) = spans[name], spans[other]
                meets = builder.and_(
                    builder.icmp_unsigned("<", start, other_stop),
                    builder.icmp_unsigned("<", other_start, stop),
                )
                if (name, other) == ("out", operation.in_place):
                    meets = builder.and_(meets, builder.icmp_unsigned("!=", start, other_start))
                _refuse_if(context, builder, meets, f"{name} overlaps {other}")
        return context.get_dummy_value()

    return intrinsic(
        lambda _, inputs, outputs, given: (types.none(inputs, outputs, given), generate)
    )


@njit
def eps(value: float) -> float:
    if not 0.0 <= value < math.inf:
        raise ValueError("eps must be finite and at least 0")
    return float(value)


@njit
def decay(value: float) -> float:
    if not 0.0 <= value <= 1.0:
        raise ValueError("decay must be between 0 and 1")
    return float(value)


def activation(kind: Any) -> str | None:
    """The name of an activation, from its type."""
    is_pair = isinstance(kind, types.BaseTuple) and len(kind) == 2
    name = kind[0] if is_pair else kind
    if is_none(name) and not is_pair:
        return None
    if not isinstance(name, types.StringLiteral):
        raise TypingError(f"activation is {kind}; in @njit code its name must be a constant")
    try:
        return checks.activation((name.literal_value, 0.0) if is_pair else name.literal_value)[0]
    except (TypeError, ValueError) as error:
        raise TypingError(str(error)) from None


def slope(activation: Any) -> float:
    raise NotImplementedError("this is for compiled code")


@overload(slope, strict=False)
def _(activation: Any) -> Any:
    usual = checks.activation(None)[1]

    def given(activation: Any) -> float:
        if not abs(activation[1]) < math.inf:
            raise ValueError("activation's slope must be finite")
        return float(activation[1])

    return given if isinstance(activation, types.BaseTuple) else lambda activation: usual


def renorm(limits: Any) -> tuple[float, float]:
    raise NotImplementedError("this is for compiled code")


@overload(renorm, strict=False)
def _(limits: Any) -> Any:
    def given(limits: Any) -> tuple[float, float]:
        r_max, d_max = limits
        if not (r_max >= 1 and d_max >= 0):
            raise ValueError("renorm's r_max must be at least 1, and its d_max at least 0")
        return float(r_max), float(d_max)

    return (lambda limits: (1.0, 0.0)) if is_none(limits) else given


def is_none(kind: Any) -> bool:
    """An overload gets an argument that was left out in one of two ways."""
    return kind is None or isinstance(kind, types.NoneType | types.Omitted)
