"""From a trace to the neutral view of `numbn.graph`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
from torch import fx

from ..._folding.algebra import Array, FoldError, Layout, as_floats
from ..._folding.algebra.tensors import to_array
from ..._folding.rules import (
    Arithmetic,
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
    Reshape,
    Role,
    Scaling,
    Sum,
    Transparent,
    from_end,
)
from .calls import (
    ARITHMETIC,
    CONVOLUTIONS,
    LAYERS,
    RESHAPES,
    RESHAPES_AS,
    SUMS,
    Call,
    call_of,
    fixed,
    names_in,
    reads_shapes_only,
)
from .modules import geometry_of, is_norm, tensors_of
from .resampling import resample_of
from .running import Trace

_GEOMETRY = ("padding", "output_padding", "stride", "dilation", "output_size")


def read(trace: Trace) -> Graph:
    inputs = [node.name for node in trace.graph.find_nodes(op="placeholder")]
    graph = Graph([_node(n, trace) for n in trace.graph.nodes if n.op != "placeholder"], inputs)
    for source, seen in trace.run.tensors.items():
        graph.values[source.name].shape = seen.shape
    for source in trace.run.outliving:
        graph.values[source.name].pinned = "is kept after the call, by the model or by a hook"
    for name in names_in(trace.graph.output_node().args):
        graph.keep_output(name)

    reader = _Reader(graph, trace)
    for node in graph:
        if node.source.name not in reader.constants:
            graph.classify(node, reader.read)
    _pin_across_changes_in_place(graph, trace)
    graph.out_of_reach += _norms_inside_calls(trace)
    return graph


def _node(source: fx.Node, trace: Trace) -> Node:
    if source.op == "call_module":
        name = str(source.target)
        op = type(trace.model.get_submodule(name)).__name__
    else:
        op = getattr(source.target, "__name__", str(source.target))
        # A layer or a norm that is a call of a function goes by the module that makes the call.
        scope = trace.scopes.get(source, "")
        is_own_work = op in (*LAYERS, "batch_norm")
        name = scope if scope and (is_own_work or is_norm(trace.model.get_submodule(scope))) else ""
    reads = names_in((source.args, source.kwargs))
    node = Node(name or source.name, op, source, reads, [source.name])
    node.reads_shapes_only = reads_shapes_only(source)
    # A constant stays among the reads, or a fold that uses it up would remove it.
    if (
        source.op == "call_method"
        and op in RESHAPES_AS
        and source.all_input_nodes[-1] not in trace.run.constants
    ):
        node.reads, node.after = reads[:1], reads[1:]
    return node


def _pin_across_changes_in_place(graph: Graph, trace: Trace) -> None:
    """Once a norm is gone, the next layer reads the norm's input, and later than the norm did.

    So nothing may change in place in between. Which tensors share memory depends on their sizes,
    and so any change counts. So does a sealed module, which may make one on other inputs.
    """
    changes = (n.source in trace.run.in_place or n.name in trace.sealed for n in graph.nodes)
    changes_before = dict(zip(graph.nodes, accumulate(changes, initial=0), strict=False))
    for node in graph:
        if isinstance(node.role, Scaling | Transparent) and any(
            consumer.role and changes_before[consumer] != changes_before[node]
            for consumer in node.output.consumers
        ):
            node.output.pinned = (
                node.output.pinned or "is read after what may change a tensor in place"
            )


def _norms_inside_calls(trace: Trace) -> Iterator[Kept]:
    calls = (str(node.target) for node in trace.graph.nodes if node.op == "call_module")
    for path in dict.fromkeys(calls):
        reason = trace.sealed.get(path, "is called as a whole")
        for name, module in trace.model.get_submodule(path).named_modules(prefix=path):
            if name != path and is_norm(module):
                yield Kept(name, f"it is inside {path!r}, which {reason}")


class _Reader:
    """Finds the role of each node."""

    def __init__(self, graph: Graph, trace: Trace) -> None:
        self.graph, self.trace, self.run = graph, trace, trace.run
        self.constants = Constants(graph, self._operation)
        changed = self.run.changed_attributes
        self._changed = {id(tensor) for name, tensor in tensors_of(trace.model) if name in changed}

    def read(self, node: Node) -> Reading | None:
        source = node.source
        if source.op == "call_module":
            if is_norm(self.trace.model.get_submodule(source.target)):
                node.listed_as = "norm"
            if reason := self.trace.sealed.get(source.target):
                raise FoldError(f"it {reason}")
        call = call_of(source, self.trace.model)
        if call is None or source not in self.run.tensors:
            if node.listed_as:
                raise FoldError("it has a forward of its own")
            return None
        if call.function in SUMS and (reading := self._sum(source, call)):
            return reading
        if call.function in ARITHMETIC:
            return self._arithmetic(node, call)

        inputs = names_in(call.arguments["input"])
        # A norm of a constant is how some layers standardize their weights.
        if call.function == "batch_norm" and not any(name in self.constants for name in inputs):
            node.listed_as = "norm"
        if not inputs or (role := self._role(source, call)) is None:
            return None
        if not isinstance(role, Layer):
            self._check_keeps_type(source, call.arguments["input"])
        arrays = ("weight", "bias", "running_mean", "running_var")
        return Reading(role, inputs, names_in([call.arguments.get(name) for name in arrays]))

    def _role(self, source: fx.Node, call: Call) -> Role | None:
        given = call.arguments
        shape = self.run.tensors[source].shape
        match call.function:
            case "linear":
                return self._layer(call, Layout.of("pytorch", "affine"))
            case function if function in CONVOLUTIONS:
                return self._convolution(source, call)
            case "batch_norm":
                return self._norm(source, call)
            case "dropout" if given.get("training", True):
                raise FoldError("it is in training mode")
            case "dropout" | "clone" | "contiguous":
                return Identity()
            case function if function in RESHAPES:
                return Reshape()
            case "cat" if isinstance(given["input"], list | tuple):
                (axis,) = fixed([given.get("dim", given.get("axis", 0))])
                return Concat(from_end(axis, shape))
            case "permute":
                order: Any = given.get("dims", source.args[1:])
                return Rearrange.transpose(fixed(order))
            case "transpose" if shape:
                order, (a, b) = list(range(len(shape))), fixed([given["dim0"], given["dim1"]])
                order[a], order[b] = order[b], order[a]
                return Rearrange.transpose(order)
        if (x := self.run.tensors.get(given["input"])) is None:
            return None
        return resample_of(call, x.shape, shape, self._may_vary(source, call, ["padding"]))

    def _may_vary(self, source: fx.Node, call: Call, names: Iterable[str]) -> bool:
        """Tell whether any of these settings may follow from the size of the input."""
        settings = [call.arguments[name] for name in names if name in call.arguments]
        return bool(settings if source in self.run.unsettled else names_in(settings))

    def _layer(self, call: Call, layout: Layout) -> Layer:
        weight, bias = self._array(call, "weight"), self._array(call, "bias")
        if weight is None or weight.ndim < 2 or (bias is not None and bias.ndim != 1):
            raise FoldError("its weight or its bias has an unusual shape")
        axis = 1 - weight.ndim
        return Layer(weight, bias, layout, weight.dtype, axis, axis)

    def _convolution(self, source: fx.Node, call: Call) -> Layer:
        given = call.arguments
        kind = "deconv" if "transpose" in call.function else "conv"
        (groups,) = fixed([given.get("groups", 1)])
        layer = self._layer(call, Layout.of("pytorch", kind, groups=groups))

        if self._may_vary(source, call, _GEOMETRY) or given.get("output_size"):
            # On other inputs they may be anything, so assume the worst.
            return replace(layer, geometry={"padding": 1 if kind == "conv" else -1})
        return replace(layer, geometry=geometry_of(given, kind, layer.weight.ndim - 2))

    def _norm(self, source: fx.Node, call: Call) -> Scaling:
        if call.arguments.get("running_mean") is None or call.arguments.get("running_var") is None:
            raise FoldError("it has no running statistics, and so uses those of each batch")
        if call.arguments.get("training"):
            raise FoldError("it is in training mode, until you call model.eval()")
        eps = call.arguments.get("eps", 1e-5)
        if names_in(eps):
            raise FoldError("its eps is not constant")
        names = "weight", "bias", "running_mean", "running_var"
        gamma, beta, mean, var = (self._array(call, name) for name in names)
        assert mean is not None and var is not None  # noqa: PT018
        gamma = np.ones_like(mean) if gamma is None else gamma
        beta = np.zeros_like(mean) if beta is None else beta
        shape = self.run.tensors[source].shape
        norm = Norm(source, gamma, beta, mean, var, float(eps))
        return Scaling.of_norm(norm, from_end(1, shape), shape)

    def _sum(self, source: fx.Node, call: Call) -> Reading | None:
        terms = [call.arguments.get(name) for name in ("input", "other")]
        alpha = call.arguments.get("alpha", 1)
        are_values = all(x in self.run.tensors and x.name not in self.constants for x in terms)
        if not are_values or names_in(alpha) or len(source.args) > 2:
            return None
        self._check_keeps_type(source, terms)
        return Reading(Sum((1, SUMS[call.function] * alpha)), names_in(terms))

    def _arithmetic(self, node: Node, call: Call) -> Reading | None:
        op = cast(Arithmetic, call.function)
        if call.arguments.keys() != {"input", "other"} or len(node.source.args) != 2:
            return None  # it has an alpha or a rounding mode
        first, second = node.source.args
        if not all(x in self.run.tensors or isinstance(x, int | float) for x in (first, second)):
            return None
        if len(node.reads) == 2:
            if (reading := self.constants.arithmetic(node, op)) is None:
                return None
        else:
            left = not isinstance(first, fx.Node)
            number = np.array(first if left else second, np.float64)
            scaling = Scaling.of_arithmetic(op, number, self.graph.shape(node.reads[0]), left=left)
            reading = Reading(scaling, node.reads)

        x = first if getattr(first, "name", None) in reading.inputs else second
        self._check_keeps_type(node.source, x)
        dtype = as_floats(to_array(torch.empty(0, dtype=self.run.tensors[x].dtype)), "input").dtype
        assert isinstance(reading.role, Scaling)
        return reading._replace(role=replace(reading.role, dtype=dtype))

    def _check_keeps_type(self, source: fx.Node, inputs: Any) -> None:
        tensors = self.run.tensors
        for x in inputs if isinstance(inputs, list | tuple) else [inputs]:
            if x not in tensors or tensors[x].dtype != tensors[source].dtype:
                raise FoldError("it changes the type of its input")
            if len(tensors[x].shape) != len(tensors[source].shape) and x is not inputs:
                raise FoldError("it joins tensors of different ranks")

    def _array(self, call: Call, name: str) -> Array | None:
        tensor = call.arguments.get(name)
        if tensor is None:
            return None
        if isinstance(tensor, fx.Node):
            return self.constants.floats(tensor.name, name)
        if call.module is not None and isinstance(getattr(type(call.module), name, None), property):
            raise FoldError(f"its {name} is computed by a property")
        if id(tensor) in self._changed:
            raise FoldError(f"its {name} changes as the model runs")
        return as_floats(to_array(tensor), name)

    def _operation(self, node: Node) -> Recipe | None:
        if node.source in self.run.changed:
            raise FoldError("changes as the model runs")
        if (tensor := self.run.constants.get(node.source)) is None:
            return None
        return Recipe(lambda *_: to_array(tensor), lambda *_: 0)  # the run has computed it
