"""The TensorFlow operations that freezing leaves between a stored array and its use."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...algebra import Array, FoldError, as_floats
from ...rules import IDENTITY, Node, Recipe, cast, count, stored
from . import protos
from .protos import attribute

IDENTITIES = ("Identity", "StopGradient")
_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "RealDiv": np.divide,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "Reciprocal": np.reciprocal,
    "ZerosLike": np.zeros_like,
    "OnesLike": np.ones_like,
}


def recipe(node: Node) -> Recipe | None:
    """Return how to evaluate `node` from constant inputs, or None if numbn cannot."""
    source = node.source
    if node.after:  # which is how a constant is tied to a branch or a loop
        raise FoldError("waits on a control edge")
    match node.op:
        case "Placeholder" | "VariableV2" | "VarHandleOp":
            raise FoldError("is not constant")
        case "PlaceholderWithDefault":
            raise FoldError("is also a graph input, which can override it")
        case "Const" if "value" in source.attr:
            return _const(source.attr["value"].tensor)
        case op if op in IDENTITIES:
            return IDENTITY
        case op if op in _ELEMENTWISE:
            return _elementwise(op)
        case "Cast" if not attribute(source, "Truncate"):
            return Recipe(lambda x: cast(x, protos.dtype_of(attribute(source, "DstT"))))
        case "Fill":
            return Recipe(lambda shape, x: np.broadcast_to(x, shape), lambda s, x: count(s))
        case "Reshape":
            return Recipe(lambda x, shape: x.reshape(shape))
        case "Squeeze":
            axes = attribute(source, "squeeze_dims")
            return Recipe(lambda x: x.squeeze(axes and tuple(axes)))
        case "ExpandDims":
            return Recipe(lambda x, axis: np.expand_dims(x, axis.item()))
        case "Transpose":
            return Recipe(np.transpose)
        case "Pack":
            return Recipe(lambda *parts: np.stack(parts, attribute(source, "axis", 0)))
        case "ConcatV2":
            return Recipe(lambda *parts: np.concatenate(parts[:-1], parts[-1].item()))
    return None


def _const(tensor: Any) -> Recipe:
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    size = count(shape)
    try:
        dtype = protos.dtype_of(tensor.dtype)
    except FoldError as refusal:
        raise FoldError(f"cannot be evaluated, as {refusal}") from None
    listed = protos.listed_values(tensor)

    def from_list() -> Array:
        # The last value stands for all that follow it, and an empty list for zeros.
        is_half = dtype.itemsize == 2  # these are listed by their bits
        values = np.array(listed[:size] or [0], np.uint16 if is_half else dtype).view(dtype)
        padded = np.pad(values, (0, max(size - len(values), 0)), mode="edge")
        return padded[:size].reshape(shape)

    if tensor.tensor_content:
        return stored(lambda: np.frombuffer(tensor.tensor_content, dtype).reshape(shape), size)
    return stored(from_list, size) if len(listed) >= size else Recipe(from_list, lambda: size)


def _elementwise(op: str) -> Recipe:
    return Recipe(
        lambda *arrays: _ELEMENTWISE[op](*(as_floats(array, "operand") for array in arrays)),
        lambda *arrays: count(np.broadcast_shapes(*(array.shape for array in arrays))),
    )
