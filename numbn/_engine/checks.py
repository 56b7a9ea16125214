"""What an argument must be. The kernels check no bounds, so this is what keeps memory safe."""

import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from .._common import float_types
from .arrays import FLOAT32, FLOAT64, Array, Axes, Library, Spec
from .maths import ACTIVATIONS, REQUIRED, Operation, Role
from .view import View

ChannelAxis = int | Sequence[int] | None
Activation = str | tuple[str, float] | None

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


def renorm(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError(f"renorm must be None or (r_max, d_max), not {value!r}")
    r_max, d_max = _real("renorm's r_max", value[0]), _real("renorm's d_max", value[1])
    if not (r_max >= 1 and d_max >= 0):
        raise ValueError(
            f"renorm's r_max must be at least 1, and its d_max at least 0, not {value}"
        )
    return r_max, d_max


def ghost(value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"ghost must be None or a number of samples, not {value!r}")
    if value < 1:
        raise ValueError(f"ghost must be at least 1, not {value}")
    return int(value)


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
    if function.endswith("backward") and (
        kept := keywords.keys() & {"activation", "mask", "beta", "renorm", "ghost"}
    ):
        raise TypeError(f"{function}() takes no {min(kept)}: stats has that of the forward pass")
    raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(keywords))!r}")


def float_type(subject: str, dtype: Any) -> None:
    if dtype is FLOAT32 or dtype is FLOAT64:  # a type's name takes long to look up
        return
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


def required(operation: Operation, arrays: Mapping[str, Array]) -> None:
    for name in REQUIRED:
        if name not in arrays and name in operation.arguments:
            raise TypeError(f"{name} must be an array, not None")


def default_rank(operation: Operation, arrays: Mapping[str, Array]) -> int:
    """How many channel axes there are if the caller does not say: as many as gamma has."""
    for name in ("gamma", *operation.given, *operation.updated):
        if name in arrays:
            return len(arrays[name].shape)
    return 1


def channel_axes(
    operation: Operation, arrays: Mapping[str, Array], shape: tuple[int, ...], given: Any
) -> Axes:
    """The axes of x that are kept, in ascending order. `given` is what `channel_axis` returned."""
    if given is None:
        rank = default_rank(operation, arrays)
        axes = (1,) if rank == 1 else tuple(range(1, 1 + rank))
    else:
        axes = (given,) if type(given) is int else given
    if len(axes) == 1 and 0 <= axes[0] < len(shape):
        return axes
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        why = " (the default, which takes axis 0 for the batch)" if given is None else ""
        raise ValueError(f"channel_axis {axes}{why} is out of range for x of shape {shape}")
    kept = sorted({axis % len(shape) for axis in axes})
    if len(kept) < len(axes):
        raise ValueError(f"channel_axis {axes} names an axis twice")
    return tuple(kept)


def rows_for(operation: Operation, view: View, channel_shape: Axes) -> tuple[Axes, Axes]:
    """The shape and order of an array with a row for each ghost, or for each of the statistics."""
    rows = view.ghosts[0] if operation.per_ghost else len(operation.stats)
    return (rows, *channel_shape), (0, *[1 + axis for axis in view.channel_order])


def fit(operation: Operation, specs: Mapping[str, Spec], x: Spec, view: View) -> None:
    """Check some arguments' types and shapes against x's."""
    axes = view.channel_axes
    channel_shape = tuple([x.shape[axis] for axis in axes])
    for name, spec in specs.items():
        role = operation.roles[name]
        if name == "mask":
            mask_view(spec, x.shape, axes)
        elif role is Role.OTHER:
            shape, order = rows_for(operation, view, channel_shape)
            is_narrow = name in (*operation.stats, "stats") and spec.dtype != FLOAT64
            if spec.shape != shape or is_narrow or not spec.is_dense(order):
                raise ValueError("stats is not laid out as the forward pass left it")
        else:
            float_type(f"{name} has type", spec.dtype)

        if role in (Role.PER_CHANNEL, Role.STATISTIC) and spec.shape != channel_shape:
            raise ValueError(
                f"{'stats.' * (role is Role.STATISTIC)}{name} has shape {spec.shape}, but x "
                f"of shape {x.shape} with channel_axis {axes} needs {channel_shape}"
            )
        if role is Role.FULL_SIZE and spec.shape != x.shape:
            raise ValueError(f"{name} has shape {spec.shape}, but x has shape {x.shape}")
        if role is Role.FULL_SIZE and spec.dtype != x.dtype:
            raise TypeError(f"{name} has type {spec.dtype}, but x has type {x.dtype}")
        if name in operation.written and spec.repeats_elements():
            raise ValueError(
                f"{name} is written to, but its strides {spec.strides} repeat elements"
            )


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


def written(library: Library, operation: Operation, arrays: Mapping[str, Array]) -> None:
    """An array that is written may share no memory with those before it, unless it is `out` and
    the very input that the operation can replace."""
    names, values = list(arrays), list(arrays.values())
    for name in filter(arrays.__contains__, operation.written):
        array, twin = arrays[name], operation.in_place if name == "out" else None
        if not library.is_writable(array):
            raise ValueError(f"{name} is read-only, but it is written in place")
        for other in library.overlapping(array, values[: names.index(name)]):
            if names[other] != twin or not _coincide(library, array, values[other]):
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
