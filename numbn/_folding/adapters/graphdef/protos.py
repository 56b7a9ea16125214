"""Small questions about GraphDef messages."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ...algebra import FoldError
from ...rules import Shape

# TensorFlow and TensorBoard each have classes of their own, and either will do.
GraphDef: TypeAlias = Any
NodeDef: TypeAlias = Any

# A DataType, and the field of a TensorProto that lists values of it.
_TYPES: dict[int, tuple[np.dtype[Any], str]] = {
    1: (np.dtype(np.float32), "float_val"),
    2: (np.dtype(np.float64), "double_val"),
    3: (np.dtype(np.int32), "int_val"),
    4: (np.dtype(np.uint8), "int_val"),
    6: (np.dtype(np.int8), "int_val"),
    9: (np.dtype(np.int64), "int64_val"),
    14: (np.dtype(ml_dtypes.bfloat16), "half_val"),
    19: (np.dtype(np.float16), "half_val"),
}
_CODES = {dtype: code for code, (dtype, _) in _TYPES.items()}


def dtype_of(code: int) -> np.dtype[Any]:
    if code not in _TYPES:
        raise FoldError(f"it has a type that cannot be folded (DataType {code})")
    return _TYPES[code][0]


def code_of(dtype: np.dtype[Any]) -> int:
    return _CODES[dtype]


def listed_values(tensor: Any) -> Any:
    return getattr(tensor, _TYPES[tensor.dtype][1])


def attribute(node: NodeDef, name: str, default: Any = None) -> Any:
    """Return an attribute. Graphs may leave out those that have their default."""
    if name not in node.attr:  # indexing would add it to the caller's graph
        return default
    kind = node.attr[name].WhichOneof("value")
    if kind == "list":
        return list(node.attr[name].list.i) or default
    return getattr(node.attr[name], kind) if kind else default


def channel_axis(node: NodeDef) -> int:
    """Return the axis of the channels, from the end, for a node with a `data_format`."""
    order = attribute(node, "data_format", b"NHWC")
    if order not in (b"NHWC", b"NCHW", b"NDHWC", b"NCDHW"):
        raise FoldError(f"it has the data format {order!r}")
    return order.index(b"C") - len(order)


def shape_of(shape: Any) -> Shape:
    if shape is None or shape.unknown_rank:
        return None
    return tuple(dim.size if dim.size > 0 else None for dim in shape.dim)


def value_name(reference: str) -> str:
    """Name a value in one way: a node's first output goes by the node's own name."""
    return reference.removesuffix(":0")
