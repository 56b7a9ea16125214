"""From a GraphDef to the neutral view."""

import numpy as np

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
    Recipe,
    Resample,
    Reshape,
    Scaling,
    Sum,
    along,
    from_end,
    length,
    with_length,
)
from . import protos
from .constants import IDENTITIES, recipe
from .protos import GraphDef, attribute, value_name
from .shapes import PADS, POOLS, REDUCTIONS, RESIZES, Shapes

GLOBAL_NORM = "BatchNormWithGlobalNormalization"
NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", GLOBAL_NORM)
_CONVOLUTIONS = {
    "Conv2D": "conv",
    "Conv3D": "conv",
    "DepthwiseConv2dNative": "depthwise",
    "Conv2DBackpropInput": "deconv",
}
_PRODUCTS = {  # with the attributes that transpose their operands
    "MatMul": ("transpose_a", "transpose_b"),
    "BatchMatMul": ("adj_x", "adj_y"),
    "BatchMatMulV2": ("adj_x", "adj_y"),
}


def read(model: GraphDef, outputs: list[str]) -> Graph:
    outputs = [value_name(name) for name in outputs]
    graph = _connect(model, outputs)
    reader = _Reader(graph, may_be_fed=set(outputs))
    for node in graph:
        if node.name not in reader.constants:
            graph.classify(node, reader.read)
        reader.shapes.infer(node)
    return graph


def _connect(model: GraphDef, outputs: list[str]) -> Graph:
    """Return the graph's nodes and values, with no roles yet."""
    if not model.node:
        raise FoldError("the graph has no nodes")
    nodes = [
        Node(
            source.name,
            source.op,
            source,
            reads=[value_name(name) for name in source.input if not name.startswith("^")],
            writes=[source.name],
            after=[name[1:] for name in source.input if name.startswith("^")],
            reads_shapes_only=source.op in ("Shape", "ShapeN", "Size", "Rank"),
            closes_loop=source.op in ("NextIteration", "RefNextIteration"),
        )
        for source in model.node
    ]
    # A node does not say how many outputs it has. Those that are named are all that matter.
    by_name = {node.name: node for node in nodes}
    read = dict.fromkeys(name for node in nodes for name in node.reads)
    for name in read | dict.fromkeys(outputs):
        owner, _, port = name.rpartition(":")
        if port.isdecimal() and owner in by_name:
            by_name[owner].writes.append(name)

    graph = Graph(nodes)
    awaited = {name for node in nodes for name in node.after}
    for name in awaited:
        graph.values[name].pinned = "has a control edge"
    for node in nodes:
        if node.name not in awaited and not any(name in read for name in node.writes):
            graph.keep_output(node.name)
    for name in outputs:
        graph.keep_output(name)
    graph.out_of_reach += [
        Kept(source.name, f"it is inside the function {function.signature.name!r}")
        for function in model.library.function
        for source in function.node_def
        if source.op in NORMS
    ]
    return graph


def is_training(node: Node) -> bool:
    return node.op != GLOBAL_NORM and attribute(node.source, "is_training", True)


def norm_arguments(node: Node) -> tuple[str, str | None, str, str, str, float]:
    """Return a norm's x, gamma, beta, mean, var and eps."""
    if node.op == GLOBAL_NORM:
        x, mean, var, beta, gamma = node.reads
        scales = attribute(node.source, "scale_after_normalization")
        eps = float(attribute(node.source, "variance_epsilon"))
        return x, gamma if scales else None, beta, mean, var, eps
    x, gamma, beta, mean, var = node.reads
    return x, gamma, beta, mean, var, attribute(node.source, "epsilon", float(np.float32(1e-4)))


def _pool(node: Node) -> Resample:
    """Read a pool. TensorFlow leaves the padding out of an average, so a shift can pass."""
    window, strides = attribute(node.source, "ksize"), attribute(node.source, "strides")
    axes = [axis for axis in range(-len(window), 0) if (window[axis], strides[axis]) != (1, 1)]
    if attribute(node.source, "padding") == b"EXPLICIT":  # which only a max pool has
        pads = np.reshape(attribute(node.source, "explicit_paddings"), (-1, 2))
        if (pads >= np.array(window)[:, None]).any():
            raise FoldError("a window may hold nothing but padding")
    return Resample(tuple(axes), maximum=node.op.startswith("Max"))


class _Reader:
    """Finds the role of each node."""

    def __init__(self, graph: Graph, may_be_fed: set[str]) -> None:
        def unless_fed(node: Node) -> Recipe | None:
            if node.name in may_be_fed:  # TensorFlow lets a caller feed any value, even a Const
                raise FoldError("is named among the outputs, so it may be fed")
            return recipe(node)

        self.graph = graph
        self.constants = Constants(graph, unless_fed)
        self.shapes = Shapes(graph, self.constants)

    def read(self, node: Node) -> Reading | None:
        reading = self._read(node)
        if node.after and reading and isinstance(reading.role, Scaling | Clamp):
            raise FoldError("it waits on a control edge")  # which would be lost with the node
        return reading

    def _read(self, node: Node) -> Reading | None:
        x = node.reads[:1]
        match node.op:
            case "Conv2DBackpropInput":
                return Reading(self._convolution(node), [node.reads[2]], [node.reads[1]])
            case op if op in _CONVOLUTIONS:
                return Reading(self._convolution(node), x, [node.reads[1]])
            case op if op in _PRODUCTS:
                return Reading(self._product(node), x, [node.reads[1]])
            case op if op in NORMS:
                node.listed_as = "norm"
                return Reading(self._norm(node), x, node.reads[1:])
            case op if op in ARITHMETIC:
                return self.constants.arithmetic_or_sum(node, ARITHMETIC[op])
            case "AddN":
                return Reading(Sum((1,) * len(node.reads)), node.reads)
            case op if op in POOLS:
                return Reading(_pool(node), x)
            case op if op in RESIZES:
                return Reading(Resample((-3, -2)), x)
            case op if op in REDUCTIONS:
                return Reading(self._reduction(node), x)
            case op if op in PADS:
                return Reading(self._pad(node), x)
            case "BiasAdd":
                return Reading(self._bias_add(node), x, [node.reads[1]])
            case "Relu":
                return Reading(Clamp(), x)
            case "Relu6":
                return Reading(Clamp(6), x)
            case "Concat":
                return self._concat(node.reads[1:], node.reads[0])
            case "ConcatV2":
                return self._concat(node.reads[:-1], node.reads[-1])
            case op if op in IDENTITIES:
                return Reading(Identity(), x)
            case "Reshape" | "Squeeze" | "ExpandDims":
                return Reading(Reshape(), x)
            case "Transpose":
                return Reading(Rearrange.transpose(self.shapes.integers(node.reads[1])), x)
            case "BatchToSpaceND":
                return Reading(self._batch_to_space(node), x)
        return None

    def _convolution(self, node: Node) -> Layer:
        source, kind = node.source, _CONVOLUTIONS[node.op]
        weight = self.constants.floats(node.reads[1], "weight")
        axis, rank = protos.channel_axis(source), weight.ndim

        # The number of groups shows only in how many channels a group's filter is applied to.
        channels = None
        if kind == "conv":
            channels = length(self.graph.shape(node.reads[0]), axis)
        elif kind == "deconv":
            sizes = self.shapes.of_deconvolution(node)
            if len(sizes) != rank or not (channels := sizes[axis]):
                raise FoldError("the number of its output channels is unknown")
        groups = channels // max(weight.shape[-2], 1) if channels else 1
        layout = Layout.of("tensorflow", kind, groups=groups)

        spatial = [i for i in range(1, rank) if i != rank + axis]
        pads = np.reshape(attribute(source, "explicit_paddings", [0] * 2 * rank), (rank, 2))
        geometry = {
            "padding": "same" if attribute(source, "padding") == b"SAME" else pads[spatial],
            "stride": np.take(attribute(source, "strides"), spatial),
            "dilation": np.take(attribute(source, "dilations", [1] * rank), spatial),
        }
        return Layer(weight, None, layout, weight.dtype, axis, axis, geometry, separate_bias=True)

    def _product(self, node: Node) -> Layer:
        weight = self.constants.matrix(node.reads[1])
        turn_x, turn_weight = (attribute(node.source, name) for name in _PRODUCTS[node.op])
        if node.op != "MatMul" and turn_x:
            raise FoldError("it transposes a batch of inputs")
        if node.op == "MatMul":
            self.graph.values[node.name].shape = (None, None)
        layout = Layout("affine", "oi" if turn_weight else "io")
        return Layer(
            weight, None, layout, weight.dtype, -1, -2 if turn_x else -1, separate_bias=True
        )

    def _norm(self, node: Node) -> Scaling:
        if is_training(node):
            raise FoldError("it is in training mode")
        x, gamma, beta, mean, var, eps = norm_arguments(node)
        get = self.constants.get
        shift = get(beta, "beta")
        scale = get(gamma, "gamma") if gamma else np.ones_like(shift)
        norm = Norm(node.source, scale, shift, get(mean, "mean"), get(var, "variance"), eps)
        rank = len(attribute(node.source, "data_format", b"NHWC"))
        self.graph.values[node.name].shape = self.graph.shape(x) or (None,) * rank
        return Scaling.of_norm(norm, protos.channel_axis(node.source), self.graph.shape(x))

    def _bias_add(self, node: Node) -> Scaling:
        bias = self.constants.floats(node.reads[1], "bias")
        shape = self.graph.shape(node.reads[0])
        # Here "NCHW" means axis 1, whatever the rank. The bias never broadcasts its input.
        axis = -1 if protos.channel_axis(node.source) == -1 else from_end(1, shape)
        shape = with_length(shape or (None,), axis, length(shape, axis) or bias.size)
        return Scaling.of_arithmetic("add", along(bias, axis), shape, left=False)

    def _concat(self, parts: list[str], axis: str) -> Reading:
        concat = Concat.of(self.shapes.integers(axis)[0], map(self.graph.shape, parts))
        return Reading(concat, parts)

    def _reduction(self, node: Node) -> Resample:
        return Resample.of(
            self.shapes.integers(node.reads[1]),
            self.graph.shape(node.reads[0]),
            maximum=node.op == "Max",
            zeros=node.op == "Sum",
            drops_axes=not attribute(node.source, "keep_dims"),
        )

    def _pad(self, node: Node) -> Resample:
        if node.op == "PadV2" and self.constants.get(node.reads[2], "filling").any():
            raise FoldError("it pads with a constant other than zero")
        pads = np.reshape(self.shapes.integers(node.reads[1]), (-1, 2))
        axes = tuple(axis for axis in range(-len(pads), 0) if pads[axis].any())
        return Resample(axes, zeros=bool(axes) and node.op != "MirrorPad")

    def _batch_to_space(self, node: Node) -> Rearrange:
        rank = len(self.graph.shape(node.reads[0]) or ())
        blocks = self.shapes.integers(node.reads[1])
        whole = list(range(1 + len(blocks), rank))
        if node.reads[2] in self.constants:  # with channels first, they have a block of 1
            crops = np.reshape(self.shapes.integers(node.reads[2]), (-1, 2))
            whole += [1 + i for i, block in enumerate(blocks) if block == 1 and not crops[i].any()]
        return Rearrange({axis - rank: axis - rank for axis in whole if axis < rank})
