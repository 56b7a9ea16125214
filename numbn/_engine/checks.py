"""What an argument must be. The kernels check no bounds, so this is what keeps memory safe."""

import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from .._common import float_types
from .arrays import Array, Axes, Library, Spec
from .maths import ACTIVATIONS, Operation

ChannelAxis = int | Sequence[int] | None
Activation = str | tuple[str, float] | None

_REQUIRED = ("x", "mean", "var")
_SLOPED, _USUAL_SLOPE = "leaky_relu", 0.01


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


def activation(value: Any) -> tuple[str | None, float]:
    """Its name, and its slope."""
    if value is None or (isinstance(value, str) and value in ACTIVATIONS):
        return value, _USUAL_SLOPE
    if isinstance(value, tuple | list) and len(value) == 2 and value[0] == _SLOPED:
        if not math.isfinite(slope := _real("activation's slope", value[1])):
            raise ValueError(f"activation's slope must be finite, not {slope}")
        return _SLOPED, slope
    error = ValueError if isinstance(value, str | tuple | list) else TypeError
    names = ", ".join(map(repr, ACTIVATIONS))
    raise error(f"activation must be None, {names} or ({_SLOPED!r}, slope), not {value!r}")


def activation_as_given(name: str | None, slope: float) -> Activation:
    """The inverse of `activation`."""
    return (name, slope) if name == _SLOPED and slope != _USUAL_SLOPE else name


def refuse_keywords(function: str, keywords: Mapping[str, object]) -> NoReturn:
    if "momentum" in keywords:
        raise TypeError(
            f"{function}() takes decay, not momentum, on whose meaning frameworks disagree: pass "
            "decay=1 - momentum for PyTorch's momentum, or decay=momentum for Keras's"
        )
    if function.endswith("backward") and (kept := keywords.keys() & {"activation", "mask", "beta"}):
        raise TypeError(f"{function}() takes no {min(kept)}: stats has that of the forward pass")
    raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(keywords))!r}")


def float_type(subject: str, dtype: Any) -> None:
    if not float_types.is_float(dtype):
        raise TypeError(f"{subject} {dtype}; it must be {float_types.LISTED}")
    if not dtype.isnative:
        raise TypeError(
            f"{subject} {dtype}, whose byte order is not this machine's; "
            f"convert it with .astype({dtype.name!r})"
        )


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
    operation: Operation, specs: Mapping[str, Spec], channel_axis: Axes | None
) -> Axes:
    """Check the types and shapes of the float arrays, and return the channel axes."""
    for name in operation.arguments:
        if name in _REQUIRED and name not in specs:
            raise TypeError(f"{name} must be an array, not None")
    per_channel = *operation.given, *operation.updated
    shapes = [specs[name].shape for name in ("gamma", *per_channel) if name in specs]
    floats = {name: spec for name, spec in specs.items() if name != "mask"}
    for name, spec in floats.items():
        float_type(f"{name} has type", spec.dtype)

    x = specs["x"]
    axes = _kept_axes(channel_axis, x.shape, len(shapes[0]) if shapes else 1)
    channel_shape = tuple(x.shape[axis] for axis in axes)
    for name, spec in floats.items():
        if name in per_channel:
            if spec.shape != channel_shape:
                raise ValueError(
                    f"{'stats.' * (name in operation.stats)}{name} has shape {spec.shape}, but x "
                    f"of shape {x.shape} with channel_axis {axes} needs {channel_shape}"
                )
        elif spec.shape != x.shape:
            raise ValueError(f"{name} has shape {spec.shape}, but x has shape {x.shape}")
        elif spec.dtype != x.dtype:
            raise TypeError(f"{name} has type {spec.dtype}, but x has type {x.dtype}")
    return axes


def mask_view(mask: Spec, shape: tuple[int, ...], channel_axes: Axes) -> Spec:
    """The mask as an array of x's `shape`, but for a 1 on the channel axes."""
    mask_type(mask.dtype, getattr(mask.dtype, "kind", "") in tuple("biu"))
    full = mask_shape(mask.shape, shape, channel_axes)
    if len(mask.shape) < len(full):
        own = iter(mask.strides)
        strides = [0 if axis in channel_axes else next(own) for axis in range(len(shape))]
    else:
        strides = [step * (size != 1) for size, step in zip(mask.shape, mask.strides, strict=True)]
    return Spec(full, tuple(strides), mask.dtype)


def mask_type(dtype: Any, is_whole: bool) -> None:
    if not is_whole:
        raise TypeError(f"mask has type {dtype}; it must hold booleans or integers")


def mask_shape(own: tuple[int, ...], shape: tuple[int, ...], channel_axes: Axes) -> tuple[int, ...]:
    """The shape that a mask of its `own` shape stands for."""
    full = tuple([1 if axis in channel_axes else size for axis, size in enumerate(shape)])
    bare = tuple([size for axis, size in enumerate(shape) if axis not in channel_axes])
    spreads = len(own) == len(full) and all(
        a == 1 or a == b for a, b in zip(own, full, strict=True)
    )
    if not spreads and own != bare:
        raise ValueError(
            f"mask has shape {own}, but x of shape {shape} with channel_axis {channel_axes} "
            f"needs {bare}, or {full} with 1 on any axis to broadcast over"
        )
    return full


def distinct_elements(name: str, spec: Spec) -> None:
    if spec.repeats_elements():
        raise ValueError(f"{name} is written to, but its strides {spec.strides} repeat elements")


def written(library: Library, operation: Operation, arrays: Sequence[Array | None]) -> None:
    """An array that is written may share no memory with those before it, unless it is `out` and
    the very input that the operation can replace."""
    names = operation.arguments
    for name in operation.written:
        if (array := arrays[position := names.index(name)]) is None:
            continue
        if not library.is_writable(array):
            raise ValueError(f"{name} is read-only, but it is written in place")
        twin = operation.in_place if name == "out" else None
        for other in library.overlapping(array, arrays[:position]):
            if names[other] != twin or not _coincide(library, array, arrays[other]):
                allowed = f"it may be {twin} itself, or " if twin else "it must be "
                raise ValueError(
                    f"{name} overlaps {names[other]}; {allowed}separate from every argument"
                )


def _coincide(library: Library, first: Array, second: Array) -> bool:
    if first is second:
        return True
    (shape, strides, _), others = library.spec(first), library.spec(second).strides
    in_step = all(n == 1 or a == b for n, a, b in zip(shape, strides, others, strict=True))
    return in_step and library.address(first) == library.address(second)
