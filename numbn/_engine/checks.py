"""What an argument must be. The kernels check no bounds, so this is what keeps memory safe."""

import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from .._common import float_types
from .arrays import Array, Axes, Library, Spec
from .maths import Operation

ChannelAxis = int | Sequence[int] | None

_REQUIRED = ("x", "mean", "var")


def eps(value: Any) -> float:
    if type(value) is not float:
        value = _real("eps", value)
    if not 0.0 <= value < math.inf:
        raise ValueError(f"eps must be finite and at least 0, not {value}")
    return value


def decay(value: Any) -> float:
    if type(value) is not float:
        value = _real("decay", value)
    if not 0.0 <= value <= 1.0:
        raise ValueError(f"decay must be between 0 and 1, not {value}")
    return value


def _real(name: str, value: Any) -> float:
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    return float(number)


def refuse_keywords(function: str, keywords: Mapping[str, object]) -> NoReturn:
    if "momentum" in keywords:
        raise TypeError(
            f"{function}() takes decay, not momentum, on whose meaning frameworks disagree: pass "
            "decay=1 - momentum for PyTorch's momentum, or decay=momentum for Keras's"
        )
    raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(keywords))!r}")


def float_type(subject: str, dtype: Any) -> None:
    if not (float_types.is_float(dtype) and dtype.isnative):
        raise TypeError(f"{subject} {dtype}; it must be {float_types.LISTED}")


def channel_axis(value: Any) -> int | Axes | None:
    return value if value is None or type(value) is int else integers("channel_axis", value)


def integers(name: str, value: Any) -> tuple[int, ...]:
    """An integer or several, as a tuple."""
    several = isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) == 1
    try:
        members = list(value) if several else [value]
        if not any(isinstance(member, bool) for member in members):
            return tuple(map(operator.index, members))
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer or a tuple of integers, not {value!r}")


def _kept_axes(channel_axis: Axes | None, shape: tuple[int, ...], rank: int) -> Axes:
    """The axes of x that are kept, in ascending order. `rank` is the channel shape's."""
    axes = tuple(range(1, 1 + rank)) if channel_axis is None else channel_axis
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        why = " (the default, which takes axis 0 for the batch)" if channel_axis is None else ""
        raise ValueError(f"channel_axis {axes}{why} is out of range for x of shape {shape}")
    kept = sorted({axis % len(shape) for axis in axes})
    if len(kept) < len(axes):
        raise ValueError(f"channel_axis {axes} names an axis twice")
    return tuple(kept)


def channel_axes_of(
    operation: Operation, named: Mapping[str, Spec], channel_axis: Axes | None
) -> Axes:
    """Check the types and shapes of the arrays that were passed, and return the channel axes."""
    for name in operation.arguments:
        if name in _REQUIRED and name not in named:
            raise TypeError(f"{name} must be an array, not None")
    for name, spec in named.items():
        float_type(f"{name} has type", spec.dtype)

    x = named["x"]
    given = {name: spec for name, spec in named.items() if name in operation.given}
    rank = len(given.get("gamma", next(iter(given.values()))).shape) if given else 1
    axes = _kept_axes(channel_axis, x.shape, rank)
    channel_shape = tuple(x.shape[axis] for axis in axes)
    for name, spec in named.items():
        if name in given:
            if spec.shape != channel_shape:
                raise ValueError(
                    f"{name} has shape {spec.shape}, but x of shape {x.shape} with "
                    f"channel_axis {axes} needs {channel_shape}"
                )
        elif spec.shape != x.shape:
            raise ValueError(f"{name} has shape {spec.shape}, but x has shape {x.shape}")
        elif spec.dtype != x.dtype:
            raise TypeError(f"{name} has type {spec.dtype}, but x has type {x.dtype}")
    return axes


def distinct_elements(name: str, spec: Spec) -> None:
    if spec.repeats_elements():
        raise ValueError(f"{name} is written to, but its strides {spec.strides} repeat elements")


def written(
    library: Library, names: Sequence[str], arrays: Sequence[Array], position: int, replaces: int
) -> None:
    """An array that is written may share no memory with those before it, unless it is the very
    one at `replaces`."""
    array = arrays[position]
    if not library.is_writable(array):
        raise ValueError(f"{names[position]} is read-only, but it is written in place")
    for other in library.overlapping(array, arrays[:position]):
        if other != replaces or not _coincide(library, array, arrays[other]):
            allowed = f"it may be {names[replaces]} itself, or " if replaces >= 0 else "it must be "
            raise ValueError(
                f"{names[position]} overlaps {names[other]}; {allowed}separate from every argument"
            )


def _coincide(library: Library, first: Array, second: Array) -> bool:
    if first is second:
        return True
    (shape, strides, _), others = library.spec(first), library.spec(second).strides
    in_step = all(n == 1 or a == b for n, a, b in zip(shape, strides, others, strict=True))
    return in_step and library.address(first) == library.address(second)
