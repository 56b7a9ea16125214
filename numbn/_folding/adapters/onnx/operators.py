"""The ONNX operators that exporters leave between stored arrays and a layer, in NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from ...algebra import Array
from ...rules import IDENTITY, Recipe, cast, count
from .protos import attribute, dtype_of
from .quantized import quantize


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b  # integers round to zero


def _clip(x: Array, low: Array | None, high: Array | None) -> Array:
    x = x if low is None else np.maximum(x, np.asarray(low, x.dtype))
    return x if high is None else np.minimum(x, np.asarray(high, x.dtype))


_BROADCASTING: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "Less": np.less,
    "Log": np.log,
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": lambda x, power: np.power(x.astype(float), power.astype(float)).astype(x.dtype),
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, np.zeros((), x.dtype)),
    "Sigmoid": lambda x: (1 / (1 + np.exp(-_wide(x)))).astype(x.dtype),
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": lambda *arrays: functools.reduce(np.add, arrays),
    "Tanh": np.tanh,
    "Where": np.where,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceL2": lambda x, **how: np.sqrt(np.sum(x * x, **how)),
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
}


def recipe(op: str, node: onnx.NodeProto) -> Recipe | None:
    """Return how to evaluate `node` from the inputs that it does not leave out."""
    if (found := _recipe(op, node)) is None or all(node.input):
        return found

    def spread(arrays: tuple[Array, ...]) -> list[Array | None]:
        given = iter(arrays)
        return [next(given) if name else None for name in node.input]

    return Recipe(lambda *a: found.compute(*spread(a)), lambda *a: found.cost(*spread(a)))


def _recipe(op: str, node: onnx.NodeProto) -> Recipe | None:
    def setting(name: str, given: Array | None) -> Any:
        """Most settings were attributes in old opsets, and are inputs now."""
        return attribute(node, name) if given is None else given.ravel().tolist()

    def axes(given: Array | None) -> tuple[int, ...] | None:
        return tuple(setting("axes", given) or ()) or None

    def no_larger(compute: Callable[..., Any]) -> Recipe:
        return Recipe(compute, lambda x, *settings: x.size)

    match op:
        case "Identity":
            return IDENTITY
        case _ if op in _BROADCASTING:
            # NumPy would take an operand too many for the place of the result.
            return Recipe(lambda *x: _BROADCASTING[op](*map(_read_only, x)), _broadcast_size)
        case _ if op in _REDUCTIONS:
            return no_larger(lambda x, given=None: _reduce(op, node, x, axes(given)))
        case "Mod":
            return Recipe(
                lambda a, b: np.fmod(a, b) if attribute(node, "fmod") else a % b, _broadcast_size
            )
        case "Clip":
            limits = attribute(node, "min"), attribute(node, "max")
            return no_larger(lambda x, low=limits[0], high=limits[1]: _clip(x, low, high))
        case "MatMul":
            return Recipe(lambda a, b: (_wide(a) @ _wide(b)).astype(a.dtype), _product_cost)
        case "Cast":
            return Recipe(lambda x: cast(x, dtype_of(attribute(node, "to"))))
        case "QuantizeLinear" if {entry.name for entry in node.attribute} <= {"axis", "saturate"}:
            return no_larger(functools.partial(quantize, axis=attribute(node, "axis", 1)))
        case "CastLike":
            return no_larger(lambda x, like: cast(x, like.dtype))
        case "Shape":
            part = slice(attribute(node, "start"), attribute(node, "end"))
            return Recipe(lambda x: np.array(x.shape[part], np.int64), lambda x: x.ndim)
        case "Size":
            return Recipe(lambda x: np.int64(x.size), lambda x: 1)
        case "Range":
            return Recipe(
                lambda start, end, step: (
                    start + step * np.arange(_steps(start, end, step), dtype=start.dtype)
                ),
                _steps,
            )
        case "Expand":
            return Recipe(
                lambda x, shape: np.broadcast_to(x, _expanded(x, shape)),
                lambda x, shape: count(_expanded(x, shape)),
            )
        case "Tile":
            return Recipe(np.tile, lambda x, repeats: x.size * count(repeats))
        case "Reshape" if attribute(node, "allowzero"):
            return no_larger(lambda x, shape: x.reshape(shape))
        case "Reshape":
            return no_larger(
                lambda x, shape: x.reshape([n or x.shape[i] for i, n in enumerate(shape)])
            )
        case "Flatten":
            axis = attribute(node, "axis", 1)
            return no_larger(lambda x: x.reshape(count(x.shape[:axis]), count(x.shape[axis:])))
        case "Squeeze":
            return no_larger(lambda x, given=None: x.squeeze(axes(given)))
        case "Unsqueeze":
            return no_larger(lambda x, given=None: np.expand_dims(x, axes(given) or ()))
        case "Transpose":
            return no_larger(lambda x: x.transpose(attribute(node, "perm")))
        case "Trilu":
            triangle = np.triu if attribute(node, "upper", 1) else np.tril
            return no_larger(lambda x, k=None: triangle(x, 0 if k is None else k.item()))
        case "Concat":
            return Recipe(lambda *parts: np.concatenate(parts, attribute(node, "axis")))
        case "Gather":
            axis = attribute(node, "axis", 0)
            return Recipe(
                lambda x, indices: x.take(indices, axis),
                lambda x, indices: x.size + x.size // (x.shape[axis] or 1) * indices.size,
            )
        case "Slice":
            return no_larger(
                lambda x, starts=None, ends=None, given=None, steps=None: _slice(
                    x, setting("starts", starts), setting("ends", ends), axes(given), steps
                )
            )
        case "Pad" if attribute(node, "mode", b"constant") == b"constant":
            filling = attribute(node, "value", 0)
            return Recipe(
                lambda x, pads=None, value=None, given=None: _pad(
                    x,
                    margins(setting("pads", pads), axes(given)),
                    filling if value is None else value,
                ),
                lambda x, pads=None, value=None, given=None: count(
                    _padded(x, margins(setting("pads", pads), axes(given)))
                ),
            )
    return None


def margins(pads: list[int], axes: Any) -> dict[int, tuple[int, int]]:
    """Return what a Pad adds before and after each axis."""
    half = len(pads) // 2
    return dict(
        zip(axes or range(-half, 0), zip(pads[:half], pads[half:], strict=True), strict=True)
    )


def _padded(x: Array, widths: dict[int, tuple[int, int]]) -> list[int]:
    shape = list(x.shape)
    for axis, pair in widths.items():
        shape[axis] += sum(max(width, 0) for width in pair)
    return shape


def _pad(x: Array, widths: dict[int, tuple[int, int]], value: Any) -> Array:
    result = np.full(_padded(x, widths), np.ravel(value)[0], x.dtype)
    inside, cropped = [slice(None)] * x.ndim, [slice(None)] * x.ndim
    for axis, (before, after) in widths.items():
        inside[axis] = slice(max(before, 0), max(before, 0) + x.shape[axis])
        cropped[axis] = slice(max(-before, 0), min(after, 0) or None)
    result[tuple(inside)] = x
    return result[tuple(cropped)]


def _slice(x: Array, starts: list[int], ends: list[int], axes: Any, steps: Array | None) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(axes or range(len(starts))):
        # Backwards from before the beginning, ONNX takes the first element and Python none.
        start = max(starts[i], -x.shape[axis])
        index[axis] = slice(start, ends[i], None if steps is None else int(steps[i]))
    return x[tuple(index)]


def _reduce(op: str, node: onnx.NodeProto, x: Array, axes: tuple[int, ...] | None) -> Array:
    if axes is None and attribute(node, "noop_with_empty_axes"):
        axes = ()
    keep = bool(attribute(node, "keepdims", 1))
    return np.asarray(_REDUCTIONS[op](_wide(x), axis=axes, keepdims=keep)).astype(x.dtype)


def _wide(x: Array) -> Array:
    return x if x.dtype.kind in "iu" else x.astype(np.float64)


def _read_only(x: Array) -> Array:
    return np.broadcast_to(x, x.shape)


def _broadcast_size(*arrays: Array) -> int:
    return count(np.broadcast_shapes(*(array.shape for array in arrays)))


def _product_cost(a: Array, b: Array) -> int:
    """Return the cost of a matrix product: the size of its result, and more for long sums."""
    terms = a.shape[-1] or 1
    rows, columns = (count([n or 1 for n in x.shape]) // terms for x in (a, b))
    return a.size + b.size + rows * columns * math.ceil(terms / 64)


def _steps(start: Array, end: Array, step: Array) -> int:
    return max(math.ceil((end.item() - start.item()) / step.item()), 0)


def _expanded(x: Array, shape: Array) -> tuple[int, ...]:
    return np.broadcast_shapes(x.shape, tuple(shape))
