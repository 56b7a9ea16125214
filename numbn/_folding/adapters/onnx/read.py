"""The role of each ONNX node."""

import math
from dataclasses import replace

import numpy as np

from ...algebra import Array, FoldError, Layout
from ...rules import (
    ARITHMETIC,
    Clamp,
    Concat,
    Constants,
    Identity,
    Layer,
    Node,
    Norm,
    Reading,
    Rearrange,
    Reshape,
    Scaling,
    Shape,
    Sum,
    from_end,
)
from . import resampling
from .protos import attribute, optional_input
from .quantized import DEQUANTIZE, QuantizedLayer, dequantized
from .scope import Scope

_GEMM_OF_ANY_RANK = 29  # the first opset in which its input need not be a matrix


def classify(scope: Scope, constants: Constants) -> None:
    reader = _Reader(scope, constants)
    for node in scope.graph:
        if node.writes and node.writes[0] not in constants:
            scope.graph.classify(node, reader.read)


def eps_of(node: Node) -> float:
    return attribute(node.source, "epsilon", float(np.float32(1e-5)))


def is_training(node: Node) -> bool:
    # Before opset 14, asking for the running statistics was what selected training.
    return bool(attribute(node.source, "training_mode")) or len(node.writes) > 1


class _Reader:
    """Finds the role of each node."""

    def __init__(self, scope: Scope, constants: Constants) -> None:
        self.graph, self.opset, self.constants = scope.graph, scope.opset, constants

    def read(self, node: Node) -> Reading | None:
        source, x = node.source, node.reads[:1]
        match node.op:
            case "Conv" | "ConvTranspose" | "Gemm" | "MatMul":
                return Reading(self._layer(node), x, node.reads[1:])
            case "BatchNormalization":
                node.listed_as = "norm"
                return Reading(self._norm(node), x, node.reads[1:])
            case op if op in ARITHMETIC:
                return self.constants.arithmetic_or_sum(node, ARITHMETIC[op])
            case "Sum" | "Mean":
                weight = 1 if node.op == "Sum" else 1 / len(node.reads)
                return Reading(Sum((weight,) * len(node.reads)), node.reads)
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
        role = resampling.read(node, self.graph, self.constants, self.opset)
        return Reading(role, x) if role else None

    def _layer(self, node: Node) -> Layer:
        name, is_product = node.source.input[1], node.op in ("Gemm", "MatMul")
        if dequantizer := self._dequantizer(name):
            weight = self.constants.get(dequantizer.reads[0], "weight")
            if is_product and (weight.ndim != 2 or attribute(node.source, "alpha", 1) != 1):
                raise FoldError("its quantized weight is no matrix, or is multiplied by an alpha")
        elif is_product:
            weight = self.constants.matrix(name)
        else:
            weight = self.constants.floats(name, "weight")

        if node.op == "MatMul":
            layer = _product(weight, "io")
        else:
            layer = self._gemm(node, weight) if is_product else self._convolution(node, weight)
        if dequantizer:
            x = self.graph.values[node.reads[0]]
            return QuantizedLayer.of(layer, dequantizer, x, self.constants, self.opset)
        return layer

    def _dequantizer(self, name: str) -> Node | None:
        """Return the node that makes this value from constant integers, if one does."""
        node = self.graph.values[name].producer
        return node if node and node.op == DEQUANTIZE and node.reads[0] in self.constants else None

    def _bias(self, node: Node) -> Array | None:
        if not (name := optional_input(node.source, 2)):
            return None
        if dequantizer := self._dequantizer(name):
            return dequantized(dequantizer, self.constants, "bias")
        return self.constants.get(name, "bias")

    def _convolution(self, node: Node, weight: Array) -> Layer:
        source = node.source
        bias = None if (bias := self._bias(node)) is None else bias.ravel()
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

    def _gemm(self, node: Node, weight: Array) -> Layer:
        source = node.source
        layer = _product(weight, "oi" if attribute(source, "transB") else "io")
        if (alpha := attribute(source, "alpha", 1)) != 1:
            weight = alpha * weight.astype(np.float64)
        if (bias := self._bias(node)) is not None:
            bias = attribute(source, "beta", 1) * bias.astype(float)
            rows = bias.shape[:-1] if math.prod(bias.shape[:-1]) != 1 else ()
            bias = np.broadcast_to(bias if rows else bias.ravel(), (*rows, layer.outputs))
        input_axis = -2 if attribute(source, "transA") else -1
        y = self.graph.values[node.writes[0]]
        if self.opset < _GEMM_OF_ANY_RANK:
            y.shape = y.shape or (None, None)
        elif input_axis == -2 and len(self.graph.shape(node.reads[0]) or ()) != 2:
            raise FoldError("it transposes an input that may be no matrix")
        return replace(layer, weight=weight, bias=bias, input_axis=input_axis, separate_bias=False)

    def _norm(self, node: Node) -> Scaling:
        if is_training(node):
            raise FoldError("it is in training mode")
        names = zip(node.reads[1:], ("gamma", "beta", "mean", "variance"), strict=True)
        arrays = [self.constants.get(name, what) for name, what in names]
        if not attribute(node.source, "spatial", 1):  # before opset 9
            arrays = list(map(_by_channel, arrays))
        gamma, beta, mean, var = arrays
        x = self.graph.values[node.reads[0]]
        x.shape = x.shape or self._shape_that_consumers_need(node.writes[0])
        norm = Norm(node.source, gamma, beta, mean, var, eps_of(node))
        return Scaling.of_norm(norm, from_end(1, x.shape), x.shape)

    def _shape_that_consumers_need(self, name: str) -> Shape:
        """Infer a value's rank from the layer that reads it, as after an unknown operator."""
        layers = ["Conv", "ConvTranspose", *["Gemm"] * (self.opset < _GEMM_OF_ANY_RANK)]
        for consumer in self.graph.values[name].consumers:
            if consumer.op in layers and consumer.reads[0] == name:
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
        if high < math.inf and self.opset < 8:
            raise FoldError("its limit would differ by channel, which needs opset 8")
        return Clamp(high)


def _product(weight: Array, axes: str) -> Layer:
    return Layer(weight, None, Layout("affine", axes), weight.dtype, -1, -1, separate_bias=True)


def _by_channel(array: Array) -> Array:
    """Shrink a parameter of shape (channels, *positions), if no position differs."""
    rows = array.reshape(len(array), -1)
    if (rows != rows[:, :1]).any():
        raise FoldError("it has a statistic for each element (spatial=0), not for each channel")
    return rows[:, 0]
