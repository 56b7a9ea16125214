"""The shapes of a GraphDef's values, as far as folding needs them.

A GraphDef seldom records any. The neutral view finds what a node's role implies, and this adds the
rest for the operations that commonly lie between layers. An unknown shape only prevents a fold.
"""

import math
from contextlib import suppress

from ...rules import MALFORMED, Constants, Graph, Layer, Node, Shape, broadcast, refined
from . import protos
from .protos import attribute

_SAME = {
    *("Abs", "BatchNormWithGlobalNormalization", "BiasAdd", "Cast", "Elu", "Erf", "Erfc", "Exp"),
    *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", "Identity", "LeakyRelu", "LRN"),
    *("Neg", "Relu", "Relu6", "Rsqrt", "Selu", "Sigmoid", "Softmax", "Softplus", "Sqrt", "Square"),
    *("IdentityN", "Tanh"),
}
_BROADCASTING = {"Add", "AddN", "AddV2", "Maximum", "Minimum", "Mul", "Pow", "RealDiv", "Sub"}
POOLS = {"AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"}
RESIZES = {"ResizeBilinear", "ResizeNearestNeighbor"}
REDUCTIONS = {"Max", "Mean", "Sum"}
PADS = {"MirrorPad", "Pad", "PadV2"}


class Shapes:
    def __init__(self, graph: Graph, constants: Constants) -> None:
        self._graph = graph
        self._constants = constants

    def infer(self, node: Node) -> None:
        """Add what is known to the shape of the first output. The inputs have had their turn."""
        value = self._graph.values[node.writes[0]]
        with suppress(*MALFORMED):  # unknown lengths end up here
            value.shape = refined(value.shape, self._shape(node))
        if "_output_shapes" in node.source.attr:
            for recorded in node.source.attr["_output_shapes"].list.shape[:1]:
                value.shape = refined(value.shape, protos.shape_of(recorded))

    def integers(self, name: str) -> list[int]:
        return self._constants.get(name, "argument").ravel().tolist()

    def lengths(self, name: str) -> tuple[int | None, ...]:
        """Read a shape that is given as a value. Keras packs the batch size with constants."""
        producer = self._graph.values[name].producer
        if name not in self._constants and producer and producer.op == "Pack":
            sizes = [self.integers(n)[0] if n in self._constants else -1 for n in producer.reads]
        else:
            sizes = self.integers(name)
        return tuple(size if size > 0 else None for size in sizes)

    def of_deconvolution(self, node: Node) -> tuple[int | None, ...]:
        """Its first input is the shape of its output, or just the height and the width."""
        sizes = self.lengths(node.reads[0])
        if len(sizes) != 2:
            return sizes
        channels = self._constants.get(node.reads[1], "weight").shape[-2]  # so it has no groups
        last = protos.channel_axis(node.source) == -1
        return (None, *sizes, channels) if last else (None, channels, *sizes)

    def _shape(self, node: Node) -> Shape:
        source = node.source
        match node.op:
            case "Placeholder" | "PlaceholderWithDefault":
                # Old graphs record an unknown shape as a scalar's.
                return protos.shape_of(attribute(source, "shape")) or None
            case "Const":
                return protos.shape_of(attribute(source, "value").tensor_shape)
            case "Reshape":
                return self.lengths(node.reads[1])
            case "Conv2DBackpropInput":
                return self.of_deconvolution(node)
        if not node.reads or (shape := self._graph.shape(node.reads[0])) is None:
            return None

        match node.op:
            case op if op in _SAME:
                return shape
            case op if op in _BROADCASTING:
                return broadcast([self._graph.shape(name) for name in node.reads])
            case op if op in POOLS:
                return _windowed(source, shape, attribute(source, "ksize"))
            case op if op in RESIZES:
                return shape[0], None, None, shape[3]
            case _ if isinstance(node.role, Layer) and node.role.layout.kind != "affine":
                window = [1, *node.role.weight.shape[:-2]]
                window.insert(len(shape) + node.role.axis, 1)
                return _windowed(source, shape, window)
            case op if op in PADS:
                pads = self.integers(node.reads[1])
                return tuple(n and n + pads[2 * i] + pads[2 * i + 1] for i, n in enumerate(shape))
            case "SpaceToBatchND":
                moved = 1 + len(self.integers(node.reads[1]))
                return (None,) * moved + shape[moved:]
            case "ExpandDims":
                at = self.integers(node.reads[1])[0] % (len(shape) + 1)
                return *shape[:at], 1, *shape[at:]
            case "Squeeze":
                return _without(shape, attribute(source, "squeeze_dims"))
            case op if op in REDUCTIONS:
                axes = self.integers(node.reads[1])
                if not attribute(source, "keep_dims"):
                    return _without(shape, axes)
                reduced = {range(len(shape))[axis] for axis in axes}
                return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
        return None


def _without(shape: tuple[int | None, ...], axes: list[int]) -> Shape:
    dropped = {range(len(shape))[axis] for axis in axes}
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


def _windowed(source: protos.NodeDef, shape: tuple[int | None, ...], window: list[int]) -> Shape:
    """Return the shape after a convolution or pooling, but for a change of channels."""
    dilations = attribute(source, "dilations", [1] * len(shape))
    pads = attribute(source, "explicit_paddings", [0] * 2 * len(shape))
    sizes = []
    for axis, (size, stride) in enumerate(zip(shape, attribute(source, "strides"), strict=True)):
        if size and attribute(source, "padding") != b"SAME":
            size += pads[2 * axis] + pads[2 * axis + 1] - dilations[axis] * (window[axis] - 1)
        sizes.append(math.ceil(size / stride) if size and size > 0 and stride > 0 else None)
    return tuple(sizes)
