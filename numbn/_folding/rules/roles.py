"""The roles that say what a node computes, in any format. Every axis is counted from the end."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from .. import algebra
from ..algebra import Array, FoldError, Layout, ScaleShift, as_floats, rounded
from .shapes import Shape, broadcast, from_end, joined, length, with_length

Arithmetic: TypeAlias = Literal["add", "sub", "mul", "div"]


@dataclass(frozen=True)
class Layer:
    """A convolution, a deconvolution or a matrix product, with constant parameters."""

    weight: Array
    bias: Array | None  # one per channel, or a matrix for a Gemm that adds one
    layout: Layout
    dtype: np.dtype[Any]  # as stored; the arrays may be wider
    axis: int  # of the output's channels
    input_axis: int
    geometry: dict[str, Any] = field(default_factory=dict)  # for `fold.into_next`
    separate_bias: bool = False  # the format adds the bias in a node of its own
    compute_dtype: np.dtype[Any] | None = None  # if it casts its weight to another type to run
    taken: ScaleShift | None = None  # the composition of the earlier norms that it has taken

    @property
    def inputs(self) -> int:
        groups, _, width = self.layout._by_group(self.weight).shape[:3]
        return groups * width

    @property
    def outputs(self) -> int:
        return math.prod(self.layout._output_shape(self.weight))

    def before(self, norm: ScaleShift) -> Self:
        """Return the one layer that computes this layer and then `norm`."""
        if narrowed := self._narrowed():
            narrowed.before(norm)
        weight, bias = algebra.into_previous(self.weight, self._channel_bias, norm, self.layout)
        return self._with(weight, bias, norm.scale)

    def after(self, norm: ScaleShift) -> Self:
        """Return the one layer that computes `norm` and then this layer."""
        taken = norm.then(self.taken) if self.taken else norm
        if self.taken and norm.shift.any():  # two folds that each cost little may add up to much
            algebra.check_cancellation_alone(taken, self.compute_dtype or self.dtype)
        if not norm.shift.any() and norm.scale.all():  # with no shift, padding is harmless
            return replace(self.scaled_by(norm, activation=None)[0], taken=taken)
        if narrowed := self._narrowed():
            narrowed.after(norm)
        weight, bias = algebra.into_next(
            self.weight, self._channel_bias, norm, self.layout, **self.geometry
        )
        return replace(self._with(weight, bias), taken=taken)

    def scaled_by(self, norm: ScaleShift, activation: str | None) -> tuple[Self, Array]:
        """Take over the scale of the `norm` before this layer. Also return the shift it leaves."""
        if narrowed := self._narrowed():
            narrowed.scaled_by(norm, activation)
        weight, shift, _ = algebra.scale_into_next(
            self.weight, norm, self.layout, activation=activation
        )
        return self._with(weight, self._channel_bias), shift

    def _narrowed(self) -> Self | None:
        """Return the layer in the type that it runs in, if that is narrower than its weight's.

        A fold must pass the checks on range and accuracy in that type too.
        """
        dtype = self.compute_dtype or self.dtype
        if dtype.itemsize >= self.weight.itemsize:
            return None
        return replace(self, weight=rounded(self.weight, dtype, "weight"), dtype=dtype)

    @property
    def _channel_bias(self) -> Array | None:
        return self.bias if self.bias is not None and self.bias.ndim == 1 else None

    def _with(self, weight: Array, bias: Array | None, scale: Array | float = 1.0) -> Self:
        if self.bias is not None and self.bias.ndim > 1:
            bias = scale * self.bias + (0 if bias is None else bias)
        if bias is None or (self.bias is None and not bias.any()):
            bias = None
        else:
            bias = rounded(bias, self.dtype, "bias")
        if weight.dtype != self.dtype:
            weight = rounded(weight, self.dtype, "weight")
        return replace(self, weight=weight, bias=bias)


@dataclass(frozen=True)
class Norm:
    """The arrays of an inference norm, and the format's own node for it."""

    source: Any
    gamma: Array
    beta: Array
    mean: Array
    var: Array
    eps: float
    adjustable: bool = True  # false if the node has no place for a gamma or for a beta


@dataclass(frozen=True)
class Scaling:
    """`scale·x + shift`, by one number each or by a vector along `axis`. It keeps x's shape."""

    map: ScaleShift
    axis: int | None
    dtype: np.dtype[Any]
    norm: Norm | None = None  # a norm that can be made to compute the map

    @classmethod
    def of_norm(cls, norm: Norm, axis: int, shape: Shape) -> Self:
        arrays = norm.gamma, norm.beta, norm.mean, norm.var
        channels = length(shape, axis) or norm.mean.size
        if any(as_floats(array, "norm's parameter").shape != (channels,) for array in arrays):
            raise FoldError("it does not have one set of parameters per channel")
        return cls(ScaleShift.from_batch_norm(*arrays, eps=norm.eps), axis, norm.beta.dtype, norm)

    @classmethod
    def of_arithmetic(cls, op: Arithmetic, constant: Array, shape: Shape, *, left: bool) -> Self:
        """Read `x op constant`, or `constant op x` if `left`, for an x of this `shape`."""
        axes = [axis for axis in range(-constant.ndim, 0) if constant.shape[axis] != 1]
        if len(axes) > 1 or constant.size == 0:
            raise FoldError("its constant varies along more than one axis")
        axis = axes[0] if axes else None
        if constant.ndim > len(shape or ()) or (axis and length(shape, axis) != constant.size):
            raise FoldError("its constant may broadcast its input to a larger shape")
        if op == "div" and (left or not constant.all()):
            raise FoldError("it divides by its input or by zero")

        values = constant.astype(np.float64).reshape(-1 if axis else ())
        match op:
            case "add":
                linear = ScaleShift(1, values)
            case "sub":
                linear = ScaleShift(-1, values) if left else ScaleShift(1, -values)
            case "mul":
                linear = ScaleShift(values, 0)
            case "div":
                linear = ScaleShift(1 / values, 0)
        return cls(linear, axis, constant.dtype)

    @property
    def scales(self) -> bool:
        return self.norm is not None or bool((self.map.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.map.shift.any())

    @property
    def size(self) -> int:
        """The number of nodes that it takes to write this."""
        return 2 if self.norm is None and self.scales and self.shifts else 1

    def then(self, other: "Scaling") -> "Scaling":
        """Return the one scaling that does this and then `other`, if it can be stored."""
        if self.axis and other.axis and self.axis != other.axis:
            raise FoldError("it scales another axis")
        norm = self.norm
        if norm is None and other.norm is not None:
            # That mean is no longer near the norm's input, and subtracting it would cost accuracy.
            norm = replace(other.norm, mean=np.zeros_like(other.norm.mean))
        merged = Scaling(self.map.then(other.map), self.axis or other.axis, self.dtype, norm)
        if self.norm is None and (self.shifts or other.norm):  # the subtraction now comes last
            algebra.check_cancellation_alone(merged.map, self.dtype)
        if norm is None:
            merged.as_arithmetic()
        else:
            merged.as_norm()
        return merged

    def as_norm(self) -> Norm:
        """Return the norm with the gamma and beta that make it compute the map."""
        assert self.norm is not None
        if not self.norm.adjustable:
            raise FoldError("the norm there lacks the gamma or beta to take it")
        norm, scale, shift = self.norm, self.map.scale, self.map.shift
        gamma = scale * np.sqrt(norm.var.astype(np.float64) + norm.eps)
        beta = shift + scale * norm.mean.astype(np.float64)
        return replace(
            norm,
            gamma=_stored_factor(gamma, norm.gamma.dtype),
            beta=rounded(beta, norm.beta.dtype, "shift"),
        )

    def as_arithmetic(self) -> list[tuple[str, Array]]:
        """Return the operations, each with its constant, that compute the map."""
        steps = []
        if self.scales or not self.shifts:
            steps.append(("mul", _stored_factor(self.map.scale, self.dtype)))
        if self.shifts:
            steps.append(("add", rounded(self.map.shift, self.dtype, "shift")))
        return [(op, along(values, self.axis)) for op, values in steps]


@dataclass(frozen=True)
class Clamp:
    """`clip(x, 0, limit)`: ReLU, ReLU6 and their kin."""

    limit: float = math.inf


@dataclass(frozen=True)
class CappedRelu:
    """`min(relu(x), cap)`, which a clamp with a limit becomes once a scale has passed through."""

    cap: Array


@dataclass(frozen=True)
class Concat:
    """Joins its inputs along `axis`."""

    axis: int

    @classmethod
    def of(cls, axis: int, parts: Iterable[Shape]) -> Self:
        """Count `axis` from the end, by the rank of any of the `parts` whose shape is known."""
        return cls(from_end(axis, next(filter(None, parts), None)))


@dataclass(frozen=True)
class Sum:
    """Adds its inputs, each times its weight: (1, 1) is a sum, and (1, -1) a difference."""

    weights: tuple[float, ...]

    def __post_init__(self) -> None:
        if not all(0 < abs(weight) < math.inf for weight in self.weights):
            raise FoldError("it multiplies a term by zero, or by a number that is not finite")


@dataclass(frozen=True)
class Resample:
    """A pool, resize or pad, which combines or copies elements only along `axes`.

    Each output is a `maximum` of inputs, or else a weighted average. A copy counts as an average.
    """

    axes: tuple[int, ...]
    maximum: bool = False
    zeros: bool = False  # zeros may be among them; or, the weights need not add up to one
    drops_axes: bool = False  # the output lacks the `axes`

    @classmethod
    def of(cls, axes: Iterable[int], shape: Shape, **how: bool) -> Self:
        """Take `axes` that are counted from either end of an input of this `shape`."""
        return cls(tuple({from_end(axis, shape) for axis in axes}), **how)

    @property
    def dropped(self) -> tuple[int, ...]:
        return self.axes if self.drops_axes else ()


@dataclass(frozen=True)
class Identity:
    """Passes its input on, as a dropout does at inference."""


@dataclass(frozen=True)
class Reshape:
    """Keeps the elements and their order: Reshape, Flatten, Squeeze and Unsqueeze."""


@dataclass(frozen=True)
class Rearrange:
    """Moves elements about. `axes` takes each input axis that stays whole to its output axis."""

    axes: dict[int, int]

    @classmethod
    def transpose(cls, order: list[int]) -> Self:
        rank = len(order)
        return cls({source % rank - rank: target - rank for target, source in enumerate(order)})


Transparent: TypeAlias = Identity | Reshape | Rearrange
Role: TypeAlias = Layer | Scaling | Clamp | CappedRelu | Concat | Sum | Resample | Transparent


def output_shape(role: Role, shapes: list[Shape]) -> Shape:
    """Return what a role alone tells of its output's shape, given those of its inputs."""
    shape = shapes[0]
    match role:
        case Layer(layout=Layout(kind="affine")):
            kept = shape if role.input_axis == role.axis else (None, None)
            return with_length(kept, role.axis, role.outputs)
        case Layer():
            return with_length((None,) * role.weight.ndim, role.axis, role.outputs)
        case Scaling(axis=int(axis)):
            return with_length(shape, axis, role.map.scale.size)
        case Concat(axis):
            return joined(shapes, axis)
        case Sum():
            return broadcast(shapes)
        case Resample(axes) if shape is not None:
            left = (axis for axis in range(-len(shape), 0) if axis not in role.dropped)
            return tuple(None if axis in axes else shape[axis] for axis in left)
        case Rearrange(axes) if shape is not None:
            moved = {target: length(shape, source) for source, target in axes.items()}
            return tuple(moved.get(axis) for axis in range(-len(shape), 0))
        case Reshape():
            return None
    return shape


def along(values: Array, axis: int | None) -> Array:
    """Shape a vector so that it broadcasts along `axis`."""
    return values.reshape((-1,) + (1,) * (-axis - 1) if axis else ())


def _stored_factor(values: Array, dtype: np.dtype[Any]) -> Array:
    """Round a product of scales, or refuse if it underflows in `dtype`."""
    result = rounded(values, dtype, "scale")
    if (np.abs(result - values) > np.abs(values) / 256).any():  # the coarsest type errs by 2⁻⁸
        raise FoldError(f"the merged scale is too small for {dtype.name}")
    return result
