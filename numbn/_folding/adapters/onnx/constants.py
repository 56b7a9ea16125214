"""Where an ONNX scope's constants come from: storage, the scope around it, shapes and types."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import onnx

from ...algebra import Array, FoldError
from ...rules import MALFORMED, Constants, Graph, Node, Recipe, cast, count, stored
from . import operators, shapes
from .model import LARGE, Model
from .protos import attribute, dtype_of, parts
from .scope import CAPTURE, DEFAULT, INITIALIZER, Scope

# The inputs whose contents a node needs, and how to evaluate it from those alone.
_Shortcut: TypeAlias = tuple[list[str], Recipe]

_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}

# The operators whose output's shape depends on what their later inputs hold.
_SHAPING = re.compile(
    r"Expand|Pad|Reduce\w+|Reshape|Resize|Slice|Split|(Uns|S)queeze|Tile|Upsample"
)
_ROUNDS = 4  # of finding shapes and constants in turn


def no_constants() -> Constants:
    """Return what lies outside a model. All scopes within it share one limit on evaluation."""
    return Constants(Graph([]), lambda node: None)


def constants_of(scope: Scope, outer: Constants) -> Constants:
    """Find the constants of `scope`, and its shapes. `outer` has what it can capture.

    Each helps to find the other: a fixed shape is a constant, and a constant can set a shape.
    """
    settings: dict[str, Array] = {}
    for _ in range(_ROUNDS):
        shapes.infer(scope, settings)
        shortcuts = {node: found for node in scope.graph if (found := _shortcut(node, scope))}
        constants = _constants(scope, shortcuts, outer)
        if not (more := dict(_settings(scope, constants, settings))):
            break
        settings |= more
    for node in shortcuts:  # when such a node goes, what computes its input must stay
        scope.graph.uses.update(name for name in node.reads if name not in constants)
    return constants


def _settings(
    scope: Scope, constants: Constants, known: dict[str, Array]
) -> Iterator[tuple[str, Array]]:
    """Yield the constant axes, sizes and scales that shape inference does not know yet."""
    shaping = (node for node in scope.graph if _SHAPING.fullmatch(str(node.op)))
    for name in dict.fromkeys(name for node in shaping for name in node.reads[1:]):
        if name in constants and name not in known:
            with suppress(*MALFORMED):  # it is refused if a fold needs it
                array = constants.get(name, "setting")
                if array.size < LARGE and array.dtype.kind in "if":
                    yield name, array


def _constants(scope: Scope, shortcuts: dict[Node, _Shortcut], outer: Constants) -> Constants:
    def operands(node: Node) -> list[str]:
        return shortcuts[node][0] if node in shortcuts else node.reads

    def recipe(node: Node) -> Recipe | None:
        if node in shortcuts:
            return shortcuts[node][1]
        if node.op == CAPTURE:
            if node.name not in outer:
                raise FoldError("is not constant")
            return Recipe(lambda: outer.get(node.name, "source"))
        return _recipe(node, scope.model)

    return Constants(scope.graph, recipe, operands=operands, within=outer)


def _shortcut(node: Node, scope: Scope) -> _Shortcut | None:
    """Tell how to evaluate a node that needs only an input's type or shape, and from what else."""
    match node.op, node.reads:
        case "CastLike", [x, like] if like in scope.types:
            to = scope.types[like]
            return [x], Recipe(lambda x: cast(x, dtype_of(to)))
        case "Size", [x] if (sizes := _sizes(x, scope)) and all(sizes) and count(sizes) < 2**63:
            return [], Recipe(lambda: np.int64(count(sizes)))
        case "Shape", _ if (sizes := _measured(node, scope)) and all(sizes):
            return [], Recipe(lambda: np.array(sizes, np.int64))
        case "Gather" | "Slice", [x, *settings] if source := scope.graph.values[x].producer:
            if source.op == "Shape" and any(sizes := _measured(source, scope)):
                return settings, Recipe(lambda *arrays: _picked(node, sizes, arrays))
    return None


def _sizes(name: str, scope: Scope) -> list[int]:
    """Return the lengths of a value's axes, with 0 for each that is not sure."""
    return [] if name in scope.unsure else [size or 0 for size in scope.graph.shape(name) or ()]


def _measured(shape: Node, scope: Scope) -> list[int]:
    """Return the output of a Shape node, with 0 for each length that is not sure."""
    if len(shape.reads) != 1 or any(e.ref_attr_name for e in shape.source.attribute):
        return []
    bounds = {entry.name: entry.i for entry in shape.source.attribute}
    return _sizes(shape.reads[0], scope)[bounds.get("start") : bounds.get("end")]


def _picked(node: Node, sizes: list[int], settings: tuple[Array, ...]) -> Array:
    """Take some lengths from a shape of which others, such as the batch's, may be unknown."""
    picker = operators.recipe(node.op, node.source)
    assert picker is not None
    picked: Array = picker.compute(np.array(sizes, np.int64), *settings)
    if not picked.all():
        raise FoldError("it depends on a size that is not fixed")
    return picked


def _recipe(node: Node, model: Model) -> Recipe | None:
    source = node.source
    if node.op == INITIALIZER:
        return _stored(source, model)
    if node.op == DEFAULT:
        raise FoldError("is also a graph input, which can override it (see --freeze-initializers)")
    if node.op == "ConstantOfShape":
        tensor = attribute(source, "value")
        filling = Recipe(np.float32) if tensor is None else _stored(tensor, model)
        return Recipe(lambda shape: np.broadcast_to(filling.compute().reshape(()), shape), count)
    if node.op == "Constant" and len(source.attribute) == 1:
        value = attribute(source, name := source.attribute[0].name)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return _stored(value, model)
        return Recipe(lambda: np.array(value, _LITERALS[name])) if name in _LITERALS else None
    return operators.recipe(node.op, source)


def _stored(tensor: onnx.TensorProto | onnx.SparseTensorProto, model: Model) -> Recipe:
    if not model.has_data(tensor):
        raise FoldError("is in an external data file that was not loaded")
    if isinstance(tensor, onnx.TensorProto):
        return stored(lambda: model.array(tensor), count(tensor.dims))
    return Recipe(
        lambda: _dense(*map(model.array, parts(tensor)), shape=tuple(tensor.dims)),
        lambda: count(tensor.dims),
    )


def _dense(values: Array, indices: Array, *, shape: tuple[int, ...]) -> Array:
    """Expand a sparse tensor, whose `indices` are flat or are rows of coordinates."""
    array = np.zeros(shape, values.dtype)
    array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, shape)] = values
    return array
