"""From the neutral view to a GraphDef."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...algebra import Array
from ...rules import Graph, Layer, Node, Norm, TrainingWriter, along, length
from .protos import GraphDef, NodeDef, code_of, value_name
from .read import GLOBAL_NORM

_OPS = {
    "add": "Add",  # every version of TensorFlow has it, unlike AddV2
    "sub": "Sub",
    "mul": "Mul",
    "div": "RealDiv",
    "min": "Minimum",
    "relu": "Relu",
    "sqrt": "Sqrt",
}
_INDEX, _WIDE = np.dtype(np.int32), np.dtype(np.float64)


class Writer(TrainingWriter):
    """Edits a copy of the graph, so that its functions and versions stay in it."""

    def __init__(self, graph: Graph, model: GraphDef) -> None:
        super().__init__(graph, model)
        self._model = type(model)()
        self._model.CopyFrom(model)
        del self._model.node[:]
        self._device = ""
        self._after: list[str] = []

    def begin(self, node: Node) -> None:
        self._device, self._after = node.source.device, node.after

    def copy(self, node: Node) -> None:
        self._like(node.source, self.graph.final_name(node.name), self._inputs(node.source))

    def layer(self, node: Node, layer: Layer, x: str, y: str) -> None:
        inputs = self._inputs(node.source)
        inputs[1] = self.constant(layer.weight, f"{node.name}/weight")
        if layer.bias is None:
            self._like(node.source, y, inputs)
            return
        product = self.graph.fresh_name(f"{node.name}/product")
        self._like(node.source, product, inputs)
        channels = length(self.graph.shape(node.reads[0]), layer.axis)  # only they show the groups
        if layer.layout.groups > 1 or (layer.layout.kind == "conv" and channels is None):
            # TensorFlow would fuse a BiasAdd with the conv, into a kernel that has no groups.
            bias = self.constant(along(layer.bias, layer.axis), f"{node.name}/bias")
            self.apply("add", [product, bias], y, layer.dtype)
            return
        bias = self.constant(layer.bias, f"{node.name}/bias")
        bias_add = self._add("BiasAdd", [product, bias], y, T=layer.dtype)
        bias_add.attr["data_format"].s = b"NHWC" if layer.axis == -1 else b"NCHW"

    def norm(self, norm: Norm, x: str, y: str) -> None:
        is_global = norm.source.op == GLOBAL_NORM
        order = ("mean", "var", "beta", "gamma") if is_global else ("gamma", "beta", "mean", "var")
        parameters = [self.constant(getattr(norm, name), f"{y}/{name}") for name in order]
        written = self._like(norm.source, y, [x, *parameters])
        if is_global:
            written.attr["scale_after_normalization"].b = True

    def constant(self, array: Array, wish: str) -> str:
        name = self.graph.fresh_name(wish)
        tensor = self._add("Const", [], name, dtype=array.dtype).attr["value"].tensor
        tensor.dtype, tensor.tensor_content = code_of(array.dtype), array.tobytes()
        tensor.tensor_shape.SetInParent()
        for size in array.shape:
            tensor.tensor_shape.dim.add(size=size)
        return name

    def apply(self, op: str, inputs: list[str], y: str, dtype: np.dtype[Any]) -> None:
        self._add(_OPS[op], inputs, y, T=dtype)

    def cast(self, x: str, y: str, source: np.dtype[Any], target: np.dtype[Any]) -> None:
        # A norm that is being converted may wait on control edges, and casts begin and end it.
        self._add("Cast", [x, *self._controls(self._after)], y, SrcT=source, DstT=target)

    def reshape(self, x: str, shape: list[int] | str, y: str) -> None:
        if isinstance(shape, str):
            sizes = self.graph.fresh_name(f"{y}/shape")
            self._add("Shape", [shape], sizes, T=_WIDE, out_type=_INDEX)
        else:
            sizes = self.constant(np.array(shape, _INDEX), f"{y}/shape")
        self._add("Reshape", [x, sizes], y, T=_WIDE, Tshape=_INDEX)

    def mean(self, x: str, axes: list[int], y: str) -> None:
        indices = self.constant(np.array(axes, _INDEX), f"{y}/axes")
        self._add("Mean", [x, indices], y, T=_WIDE, Tidx=_INDEX).attr["keep_dims"].b = True

    def expose(self, name: str, dtype: np.dtype[Any]) -> None:
        """Do nothing, since any node of a GraphDef can be fetched."""

    def finish(self) -> GraphDef:
        # TensorFlow refuses a graph that asks to place a node beside one that is gone.
        places = {f"loc:@{node.name}".encode() for node in self._model.node}
        for node in self._model.node:
            if "_class" in node.attr:
                wishes = node.attr["_class"].list.s
                wishes[:] = [wish for wish in wishes if wish in places]
        return self._model

    def _inputs(self, source: NodeDef) -> list[str]:
        data = [name for name in source.input if not name.startswith("^")]
        for index, name in enumerate(data):
            if (final := self.graph.final_name(value_name(name))) != value_name(name):
                data[index] = final
        return data + self._controls([name[1:] for name in source.input if name.startswith("^")])

    def _controls(self, names: list[str]) -> list[str]:
        """Return the control inputs for `names`, without those of constants that were removed."""
        producers = ((name, self.graph.values[name].producer) for name in names)
        return [f"^{name}" for name, producer in producers if producer and not producer.removed]

    def _like(self, source: NodeDef, name: str, inputs: Sequence[str]) -> NodeDef:
        node = self._model.node.add()
        node.CopyFrom(source)
        node.name, node.input[:] = name, inputs
        return node

    def _add(self, op: str, inputs: list[str], name: str, **types: np.dtype[Any]) -> NodeDef:
        node = self._model.node.add(name=name, op=op, input=inputs, device=self._device)
        for key, dtype in types.items():
            node.attr[key].type = code_of(dtype)
        return node
