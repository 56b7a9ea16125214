"""The ONNX operators that exporters leave between a stored array and its layer."""

import numpy as np
import onnx
from onnx import numpy_helper

from ...algebra import Array, FoldError
from ...rules import ELEMENTWISE, IDENTITY, Node, Recipe, cast, count, elementwise, stored
from .protos import attribute, dtype_of

_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def operation(node: Node) -> Recipe | None:
    source = node.source

    def axes(given: Array | None) -> tuple[int, ...] | None:  # an input from opset 13 on
        listed = attribute(source, "axes") if given is None else given.ravel().tolist()
        return tuple(listed) if listed else None

    match node.op:
        case "initializer":
            return _stored(source)
        case "input with a default":
            raise FoldError("is also a graph input, which can override it")
        case "Constant":
            return _constant(source)
        case "Identity":
            return IDENTITY
        case op if op in ELEMENTWISE:
            return elementwise(op)
        case "Cast":
            return Recipe(lambda x: cast(x, dtype_of(attribute(source, "to"))))
        case "CastLike":
            return Recipe(lambda x, like: cast(x, like.dtype), lambda x, like: x.size)
        case "ConstantOfShape":
            return Recipe(lambda shape: np.broadcast_to(_filling(source), shape), count)
        case "Expand":
            return Recipe(
                lambda x, shape: np.broadcast_to(x, _expanded(x, shape)),
                lambda x, shape: count(_expanded(x, shape)),
            )
        case "Shape":
            part = slice(attribute(source, "start"), attribute(source, "end"))
            return Recipe(lambda x: np.array(x.shape[part], np.int64), lambda x: x.ndim)
        case "Reshape":
            return Recipe(
                lambda x, shape: x.reshape([n or x.shape[i] for i, n in enumerate(shape)])
            )
        case "Squeeze":
            return Recipe(lambda x, given=None: x.squeeze(axes(given)))
        case "Unsqueeze":
            return Recipe(lambda x, given=None: np.expand_dims(x, axes(given) or ()))
        case "Transpose":
            return Recipe(lambda x: x.transpose(attribute(source, "perm")))
        case "Concat":
            return Recipe(lambda *parts: np.concatenate(parts, attribute(source, "axis")))
    return None


def _stored(tensor: onnx.TensorProto) -> Recipe:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise FoldError("is in an external data file that was not loaded")
    return stored(lambda: numpy_helper.to_array(tensor), count(tensor.dims))


def _constant(node: onnx.NodeProto) -> Recipe | None:
    match node.attribute[:]:
        case [entry] if entry.name == "value":
            return _stored(entry.t)
        case [entry] if entry.name in _LITERALS:
            return Recipe(lambda: np.array(attribute(node, entry.name), _LITERALS[entry.name]))
    return None


def _filling(node: onnx.NodeProto) -> Array:
    tensor = attribute(node, "value")
    return np.zeros((), np.float32) if tensor is None else _stored(tensor).compute().reshape(())


def _expanded(x: Array, shape: Array) -> tuple[int, ...]:
    return np.broadcast_shapes(x.shape, tuple(shape))
