"""From the neutral view back to an ONNX graph."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...algebra import Array
from ...rules import Graph, Layer, Node, Norm, TrainingWriter
from . import protos
from .model import Model
from .quantized import DEQUANTIZE, QuantizedLayer
from .scope import Scope


class Writer(TrainingWriter):
    """Edits the scope's own message, so that whatever numbn does not know stays in it.

    A call in which a fold has changed something is written as the nodes that it stands for.
    """

    def __init__(self, graph: Graph, scope: Scope) -> None:
        super().__init__(graph, scope)
        self._scope, self._body, self._opset = scope, scope.body, scope.opset
        self._lists_inputs = protos.lists_initializers_as_inputs(scope.model.proto)
        changed = scope.edited | {node for node in graph.nodes if node.rewritten or node.removed}
        self._opened = {scope.calls[node] for node in changed & scope.calls.keys()}
        self._written: set[Node] = set()
        if self._opened and scope.functions:
            scope.functions.import_opsets()

        del self._body.node[:]
        if isinstance(body := self._body, onnx.GraphProto):
            gone = {name for node in graph.nodes if node.removed for name in node.writes}
            protos.drop(body.initializer, gone.__contains__)
            protos.drop(body.sparse_initializer, gone.__contains__)
            if self._lists_inputs and scope.is_main:
                protos.drop(body.input, gone.__contains__)

    def copy(self, node: Node) -> None:
        if (call := self._scope.calls.get(node)) and call not in self._opened:
            node = call
        if isinstance(source := node.source, onnx.NodeProto) and node not in self._written:
            self._written.add(node)
            rename = self.graph.final_name
            self.like(source, map(rename, source.input), map(rename, source.output))

    def layer(self, node: Node, layer: Layer, x: str, y: str) -> None:
        weight = self.constant(layer.weight, f"{node.name}/weight")
        if isinstance(layer, QuantizedLayer):
            scale = self.constant(layer.scale, f"{node.name}/scale")
            operands = [weight, scale, self.constant(layer.zero, f"{node.name}/zero_point")]
            weight = self.graph.fresh_name(f"{node.name}/dequantized")
            self._add(DEQUANTIZE, operands, weight, axis=layer.channel_axis)
        inputs, bias = [x, weight], layer.bias
        if bias is None and node.op == "Gemm" and self._opset < 11:  # where C is not optional
            bias = np.zeros(layer.outputs, layer.dtype)
        biases = [] if bias is None else [self.constant(bias, f"{node.name}/bias")]

        if biases and layer.separate_bias:
            product = self.graph.fresh_name(f"{y}/product")
            self.like(node.source, inputs, [product])
            self._add("Add", [product, *biases], y)
        else:
            written = self.like(node.source, inputs + biases, [y])
            protos.drop(written.attribute, lambda name: name in ("alpha", "beta"))  # folded in

    def norm(self, norm: Norm, x: str, y: str) -> None:
        arrays = {"gamma": norm.gamma, "beta": norm.beta, "mean": norm.mean, "var": norm.var}
        parameters = [self.constant(array, f"{y}/{name}") for name, array in arrays.items()]
        written = self.like(norm.source, [x, *parameters], [y])
        protos.drop(written.attribute, lambda name: name == "spatial")  # they are by channel now

    def constant(self, array: Array, wish: str) -> str:
        name = self.graph.fresh_name(wish)
        self.store(array, name)
        return name

    def store(self, array: Array, name: str) -> None:
        tensor = self._scope.model.tensor(array, name)
        if not self._scope.is_main:  # a function has no initializers, nor has an old subgraph
            self._add("Constant", [], name, value=tensor)
            return
        main = self._scope.model.proto.graph
        main.initializer.append(tensor)
        if self._lists_inputs:
            main.input.append(helper.make_tensor_value_info(name, tensor.data_type, array.shape))

    def apply(self, op: str, inputs: list[str], y: str, dtype: np.dtype[Any]) -> None:
        self._add(op.capitalize(), inputs, y)

    def cast(self, x: str, y: str, source: np.dtype[Any], target: np.dtype[Any]) -> None:
        self._add("Cast", [x], y, to=helper.np_dtype_to_tensor_dtype(target))

    def reshape(self, x: str, shape: list[int] | str, y: str) -> None:
        if isinstance(shape, str):
            self._add("Shape", [shape], sizes := self.graph.fresh_name(f"{y}/shape"))
        else:
            sizes = self.constant(np.array(shape, np.int64), f"{y}/shape")
        self._add("Reshape", [x, sizes], y)

    def mean(self, x: str, axes: list[int], y: str) -> None:
        if self._opset < 18:
            self._add("ReduceMean", [x], y, axes=axes)
        else:
            self._add("ReduceMean", [x, self.constant(np.array(axes, np.int64), f"{y}/axes")], y)

    def expose(self, name: str, dtype: np.dtype[Any]) -> None:
        element_type = helper.np_dtype_to_tensor_dtype(dtype)
        info = helper.make_tensor_value_info(name, element_type, [None])
        self._scope.model.proto.graph.output.append(info)

    def finish(self) -> Model:
        defined = set(protos.names_defined(self._body))
        protos.drop(self._body.value_info, lambda n: n in self.graph.values and n not in defined)
        return self._scope.model

    def like(
        self, source: onnx.NodeProto, inputs: Iterable[str], outputs: Iterable[str]
    ) -> onnx.NodeProto:
        node = self._body.node.add()
        node.CopyFrom(source)
        node.input[:], node.output[:] = inputs, outputs
        return node

    def _add(self, op: str, inputs: list[str], y: str, **attributes: Any) -> None:
        name = self.graph.fresh_name(f"{y}/{op}")
        self._body.node.append(helper.make_node(op, inputs, [y], name, **attributes))
