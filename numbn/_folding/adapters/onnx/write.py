"""From the neutral view to an ONNX model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...algebra import Array
from ...rules import Graph, Layer, Node, Norm, TrainingWriter
from . import protos


class Writer(TrainingWriter):
    """Edits a copy of the model, so that whatever numbn does not know stays in it."""

    def __init__(self, graph: Graph, model: onnx.ModelProto) -> None:
        super().__init__(graph, model)
        self._opset = protos.opset(model)
        self._model = onnx.ModelProto()
        self._model.CopyFrom(model)
        self._main = self._model.graph
        del self._main.node[:]

        gone = {name for node in graph.nodes if node.removed for name in node.writes}
        protos.drop(self._main.initializer, gone.__contains__)
        if protos.lists_initializers_as_inputs(model):
            protos.drop(self._main.input, gone.__contains__)

    def copy(self, node: Node) -> None:
        if isinstance(source := node.source, onnx.NodeProto):
            rename = self.graph.final_name
            self.like(source, map(rename, source.input), map(rename, source.output))

    def layer(self, node: Node, layer: Layer, x: str, y: str) -> None:
        inputs = [x, self.constant(layer.weight, f"{node.name}/weight")]
        bias = layer.bias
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
        self.like(norm.source, [x, *parameters], [y])

    def constant(self, array: Array, wish: str) -> str:
        name = self.graph.fresh_name(wish)
        self.store(array, name)
        return name

    def store(self, array: Array, name: str) -> None:
        tensor = self._main.initializer.add()
        tensor.CopyFrom(numpy_helper.from_array(array, name))
        if protos.lists_initializers_as_inputs(self._model):
            info = helper.make_tensor_value_info(name, tensor.data_type, array.shape)
            self._main.input.append(info)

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
        self._main.output.append(helper.make_tensor_value_info(name, element_type, [None]))

    def finish(self) -> onnx.ModelProto:
        defined = set(protos.names_defined(self._main))
        protos.drop(self._main.value_info, lambda n: n in self.graph.values and n not in defined)
        return self._model

    def like(
        self, source: onnx.NodeProto, inputs: Iterable[str], outputs: Iterable[str]
    ) -> onnx.NodeProto:
        node = self._main.node.add()
        node.CopyFrom(source)
        node.input[:], node.output[:] = inputs, outputs
        return node

    def _add(self, op: str, inputs: list[str], y: str, **attributes: Any) -> None:
        name = self.graph.fresh_name(f"{y}/{op}")
        self._main.node.append(helper.make_node(op, inputs, [y], name, **attributes))
