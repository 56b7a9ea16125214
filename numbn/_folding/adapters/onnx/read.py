"""From an ONNX model to the neutral view."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import onnx

from ...algebra import FoldError, Layout
from ...rules import (
    ARITHMETIC,
    Clamp,
    Concat,
    Constants,
    Graph,
    Identity,
    Kept,
    Layer,
    Node,
    Norm,
    Reading,
    Rearrange,
    Reshape,
    Scaling,
    Shape,
    from_end,
)
from . import protos, shapes
from .constants import operation
from .protos import attribute, optional_input


def read(model: onnx.ModelProto, outputs: list[str]) -> Graph:
    graph = connect(model)
    for name in outputs:
        graph.keep_output(name)
    shapes.infer(model, graph)
    reader = _Reader(graph)
    for node in graph:
        if node.writes and node.writes[0] not in reader.constants:
            graph.classify(node, reader.read)
    return graph


def connect(model: onnx.ModelProto) -> Graph:
    """Return the model's nodes and values, with no roles yet."""
    protos.opset(model)
    main = model.graph
    stored = list(_initializers(model))
    inputs = {info.name for info in main.input} - {node.name for node in stored}
    graph = Graph([*stored, *map(_node, main.node)], inputs)

    for source in main.node:
        for name in protos.captures(protos.bodies(source)):
            graph.values[name].pinned = "is used by a subgraph"
    training = [g for info in model.training_info for g in (info.initialization, info.algorithm)]
    for name in (*(info.name for info in main.output), *protos.captures(training)):
        graph.keep_output(name)

    inner = list(protos.subgraphs(main.node))
    graph.taken_names.update(name for g in inner + training for name in protos.names_defined(g))
    graph.out_of_reach += _norms_inside(inner, "a subgraph")
    for function in model.functions:
        bodies = [function, *protos.subgraphs(function.node)]
        graph.out_of_reach += _norms_inside(bodies, "a function, which onnx.inliner can inline")
    return graph


def _initializers(model: onnx.ModelProto) -> Iterator[Node]:
    """Yield each initializer as a node, so that it is evaluated and removed like any constant."""
    variables: set[str] = set()
    if not protos.lists_initializers_as_inputs(model):
        variables.update(info.name for info in model.graph.input)
    for info in model.training_info:
        variables.update(e.key for e in (*info.initialization_binding, *info.update_binding))
    for tensor in model.graph.initializer:
        op = "input with a default" if tensor.name in variables else "initializer"
        yield Node(tensor.name, op, tensor, [], [tensor.name])
    for sparse in model.graph.sparse_initializer:
        yield Node(sparse.values.name, "sparse initializer", sparse, [], [sparse.values.name])


def _node(source: onnx.NodeProto) -> Node:
    op, writes = protos.op_of(source), list(filter(None, source.output))
    return Node(
        source.name or next(iter(writes), ""),
        op,
        source,
        [*filter(None, source.input), *protos.captures(protos.bodies(source))],
        writes,
        reads_shapes_only=op in ("Shape", "Size"),
    )


def _norms_inside(
    bodies: Iterable[onnx.GraphProto | onnx.FunctionProto], place: str
) -> Iterator[Kept]:
    for body in bodies:
        for source in body.node:
            if protos.op_of(source) == "BatchNormalization":
                yield Kept(_node(source).name, f"it is inside {place}")


def eps_of(node: Node) -> float:
    return attribute(node.source, "epsilon", float(np.float32(1e-5)))


def is_training(node: Node) -> bool:
    # Before opset 14, asking for the running statistics was what selected training.
    return bool(attribute(node.source, "training_mode")) or len(node.writes) > 1


class _Reader:
    """Finds the role of each node."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.constants = Constants(graph, operation)

    def read(self, node: Node) -> Reading | None:
        source, x = node.source, node.reads[:1]
        match node.op:
            case "Conv" | "ConvTranspose":
                return Reading(self._convolution(node), x, node.reads[1:])
            case "Gemm":
                return Reading(self._gemm(node), x, node.reads[1:])
            case "MatMul":
                return Reading(self._product(node, "io"), x, node.reads[1:])
            case "BatchNormalization":
                node.listed_as = "norm"
                return Reading(self._norm(node), x, node.reads[1:])
            case op if op in ARITHMETIC:
                return self.constants.arithmetic(node, ARITHMETIC[op])
            case "Relu":
                return Reading(Clamp(), x)
            case "Clip":
                return Reading(self._clip(node), x, node.reads[1:])
            case "Concat":
                concat = Concat.of(attribute(source, "axis"), map(self.graph.shape, node.reads))
                return Reading(concat, node.reads)
            case "Identity":
                return Reading(Identity(), x)
            case "Dropout":
                if (mode := optional_input(source, 2)) and self.constants.get(mode, "mode").any():
                    raise FoldError("it is in training mode")
                return Reading(Identity(), x)
            case "Flatten" | "Reshape" | "Squeeze" | "Unsqueeze":
                return Reading(Reshape(), x)
            case "Transpose":
                reverse = list(range(len(self.graph.shape(x[0]) or ())))[::-1]
                return Reading(Rearrange.transpose(attribute(source, "perm", reverse)), x)
        return None

    def _convolution(self, node: Node) -> Layer:
        source = node.source
        weight = self.constants.floats(source.input[1], "weight")
        name = optional_input(source, 2)
        bias = self.constants.get(name, "bias").ravel() if name else None
        kind = "conv" if node.op == "Conv" else "deconv"
        layout = Layout.of("onnx", kind, groups=attribute(source, "group", 1))

        spatial = weight.ndim - 2
        padding = np.reshape(attribute(source, "pads", [0] * 2 * spatial), (2, spatial)).T
        mode = attribute(source, "auto_pad") or b"NOTSET"  # as onnxruntime reads an empty one
        if mode != b"NOTSET":
            padding[:] = 0
        padding[:, 1] -= attribute(source, "output_padding", 0)
        if attribute(source, "output_shape"):
            padding[:] = -1  # it follows from the input's size, so assume the worst
        geometry = {
            "padding": "same" if mode.startswith(b"SAME") and not padding.any() else padding,
            "stride": attribute(source, "strides", 1),
            "dilation": attribute(source, "dilations", 1),
        }
        return Layer(weight, bias, layout, weight.dtype, -spatial - 1, -spatial - 1, geometry)

    def _product(self, node: Node, axes: str) -> Layer:
        weight = self.constants.matrix(node.source.input[1])
        return Layer(weight, None, Layout("affine", axes), weight.dtype, -1, -1, separate_bias=True)

    def _gemm(self, node: Node) -> Layer:
        source = node.source
        layer = self._product(node, "oi" if attribute(source, "transB") else "io")
        weight, bias = layer.weight, None
        if (alpha := attribute(source, "alpha", 1)) != 1:
            weight = alpha * weight.astype(np.float64)
        if name := optional_input(source, 2):
            bias = attribute(source, "beta", 1) * self.constants.get(name, "bias").astype(float)
            rows = bias.shape[:1] if bias.ndim == 2 and len(bias) != 1 else ()
            bias = np.broadcast_to(bias if rows else bias.ravel(), (*rows, layer.outputs))
        input_axis = -2 if attribute(source, "transA") else -1
        self.graph.values[node.writes[0]].shape = self.graph.shape(node.writes[0]) or (None, None)
        return replace(layer, weight=weight, bias=bias, input_axis=input_axis, separate_bias=False)

    def _norm(self, node: Node) -> Scaling:
        if is_training(node):
            raise FoldError("it is in training mode")
        names = zip(node.reads[1:], ("gamma", "beta", "mean", "variance"), strict=True)
        gamma, beta, mean, var = (self.constants.get(name, what) for name, what in names)
        x = self.graph.values[node.reads[0]]
        x.shape = x.shape or self._shape_that_consumers_need(node.writes[0])
        norm = Norm(node.source, gamma, beta, mean, var, eps_of(node))
        return Scaling.of_norm(norm, from_end(1, x.shape), x.shape)

    def _shape_that_consumers_need(self, name: str) -> Shape:
        """After an unknown operator, only the next layer can tell the rank."""
        for consumer in self.graph.values[name].consumers:
            if consumer.op in ("Conv", "ConvTranspose", "Gemm") and consumer.reads[0] == name:
                return (None,) * self.constants.get(consumer.reads[1], "next layer's weight").ndim
        return None

    def _clip(self, node: Node) -> Clamp:
        low, high = (
            float(self.constants.get(name, side).item())  # inputs from opset 11 on
            if (name := optional_input(node.source, index))
            else attribute(node.source, side, default)
            for index, side, default in ((1, "min", -math.inf), (2, "max", math.inf))
        )
        if low != 0 or not high > 0:
            raise FoldError("it does not clip at zero from below")
        return Clamp(high)
