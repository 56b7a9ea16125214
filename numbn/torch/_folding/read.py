"""From a model's program to the graph that the folding rules work on.

The rules are told only those lengths that hold for every input: the channels at a layer or a norm,
and the sizes that the code spells out.
"""

import pickle
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import fx, nn

from ..._folding.algebra import Array, FoldError, Layout, ScaleShift, as_floats
from ..._folding.algebra.tensors import to_array
from ..._folding.rules import (
    Concat,
    Graph,
    Identity,
    Layer,
    Node,
    Norm,
    Reading,
    Role,
    Scaling,
    Shape,
    Sum,
    Transparent,
    from_end,
    refined,
    with_length,
)
from .calls import (
    CONVOLUTIONS,
    LAYERS,
    RESHAPES_AS,
    SUMS,
    NodeCall,
    call_of,
    changes_nothing,
    fixed,
    names_in,
    reads_shapes_only,
)
from .code import choice, unknown
from .example import Seen
from .modules import ARRAYS, geometry_of, pruned
from .moving import matrix_of, movement_of
from .program import Program

_GEOMETRY = ("padding", "output_padding", "stride", "dilation")


def read(program: Program, seen: dict[str, set[Seen]]) -> Graph:
    reader = _Reader(program, seen)
    graph = reader.graph
    for source, method in program.results.items():
        for name in names_in(source.args):
            graph.values[name].pinned = f"is returned by {method}()"
    for node in graph:
        graph.classify(node, reader.read)
    _pin_across_changes_in_place(graph)
    return graph


def _pin_across_changes_in_place(graph: Graph) -> None:
    """Once a norm is gone, the next layer reads the norm's input, and later than the norm did.

    So nothing may change in place in between. Any function that is not known might do that.
    """
    changes = (not changes_nothing(node.source, node.role) for node in graph.nodes)
    changes_before = dict(zip(graph.nodes, accumulate(changes, initial=0), strict=False))
    for node in graph:
        if isinstance(node.role, Scaling | Transparent) and any(
            consumer.role and changes_before[consumer] != changes_before[node]
            for consumer in node.output.consumers
        ):
            node.output.pinned = (
                node.output.pinned or "is read after what may change a tensor in place"
            )


@dataclass(frozen=True)
class _SharedLayer(Layer):
    """A layer that does each fold once, however many methods call it with the same norm."""

    folds: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)

    def before(self, norm: ScaleShift) -> Self:
        return self._once(super().before, norm)

    def after(self, norm: ScaleShift) -> Self:
        return self._once(super().after, norm)

    def _once(self, fold: Any, norm: ScaleShift) -> Self:
        if (key := (fold.__name__, pickle.dumps(norm))) not in self.folds:
            self.folds[key] = fold(norm)
        return self.folds[key]


class _Reader:
    """Finds the role of each node."""

    def __init__(self, program: Program, seen: dict[str, set[Seen]]) -> None:
        self.program, self.seen = program, seen
        calls = program.layers | program.norms
        self.owners = {node: path for path, nodes in calls.items() for node in nodes}
        self._layers: dict[Any, Layer] = {}
        sources = program.graph.nodes
        nodes = [self._node(source) for source in sources if source.op != "placeholder"]
        self.graph = Graph(nodes, [source.name for source in sources if source.op == "placeholder"])

    def _node(self, source: fx.Node) -> Node:
        name, op = source.name, getattr(source.target, "__name__", str(source.target))
        if source.op == "call_module":
            name, op = op, type(self.program.modules[op]).__name__
        reads = names_in((source.args, source.kwargs))
        if source.target in (choice, unknown):
            op = "the value" if source.target is choice else "the code at"
        node = Node(self.owners.get(source, name), op, source, reads, [source.name])
        node.reads_shapes_only = reads_shapes_only(source)
        if source.op == "call_method" and op in RESHAPES_AS:
            node.reads, node.after = reads[:1], reads[1:]
        return node

    def read(self, node: Node) -> Reading | None:
        source = node.source
        if source.target is choice:
            if source.name.startswith("hook"):
                raise FoldError("a module there has hooks, so fold before adding them")
            raise FoldError("which value comes there depends on the input or on an argument")
        call, path = call_of(source, self.program.model), self.owners.get(source)
        if path in self.program.norms:
            node.listed_as = "norm"
        module = str(source.target) if source.op == "call_module" else path
        if module is not None and (reason := self.program.obstacles.get(module)):
            raise FoldError(reason)
        if path in self.program.norms:
            return Reading(self._norm(source, path), names_in(source.args))
        if call is None:
            return None
        if call.function in SUMS:
            return self._sum(source, call)
        inputs = names_in(call.arguments["input"])
        if not inputs or (role := self._role(source, call, self.graph.shape(inputs[0]))) is None:
            return None
        return Reading(role, inputs)

    def _role(self, source: fx.Node, call: NodeCall, shape: Shape) -> Role | None:
        given = call.arguments
        if call.function == "cat" and isinstance(given["input"], tuple):
            (axis,) = fixed([given.get("dim", given.get("axis", 0))])
            return Concat.of(axis, map(self.graph.shape, names_in(given["input"])))
        if not isinstance(given["input"], fx.Node):
            return None
        match call.function:
            case function if function in LAYERS:
                return self._layer(source, call)
            case "batch_norm":
                raise FoldError("it is written out in a forward, which cannot be changed")
            case "dropout" if given.get("training", True):
                raise FoldError("it is in training mode")
            case "dropout" | "clone" | "contiguous":
                return Identity()
        value = self.graph.values[given["input"].name]
        if len(value.consumers) == 1:
            value.shape = shape = matrix_of(source, call, shape, self.program.model) or shape
        role, self.graph.values[source.name].shape = movement_of(source, call, shape)
        return role

    def _sum(self, source: fx.Node, call: NodeCall) -> Reading | None:
        terms = [call.arguments.get(name) for name in ("input", "other")]
        alpha = call.arguments.get("alpha", 1)
        if not all(isinstance(x, fx.Node) for x in terms) or names_in(alpha) or source.args[2:]:
            return None
        return Reading(Sum((1, SUMS[call.function] * alpha)), names_in(terms))

    def _seen(self, source: fx.Node, path: str, x: fx.Node, channels: bool = False) -> Seen:
        """Return how the example called a module, and note the rank of its input `x`."""
        if path not in self.seen:
            raise FoldError("the example did not reach it")
        first, *others = self.seen[path]
        value = self.graph.values[x.name]
        known = value.shape if value.producer and value.producer.role else None
        ranks = {first.rank, *(other.rank for other in others), *([len(known)] if known else [])}
        if len(ranks) > 1:
            raise FoldError("it is called with inputs of different ranks")
        shape: Shape = (None,) * first.rank
        self.graph.values[source.name].shape = shape
        if channels:
            shape = with_length(shape, 1 - first.rank, first.channels)
        value.shape = refined(known, shape)
        return first

    def _layer(self, source: fx.Node, call: NodeCall) -> Layer:
        if (path := self.owners.get(source)) is None:
            raise FoldError("it does not use the weight and bias of one module as they are")
        module, given = self.program.modules[path], call.arguments
        if call.module is not None:
            self._seen(source, path, given["input"])
        if "bias" in pruned(module):
            raise FoldError("its bias is pruned, and so cannot take a shift")
        weight, bias = _array(module, "weight"), _array(module, "bias")
        if weight is None or weight.ndim < 2 or (bias is not None and bias.ndim != 1):
            raise FoldError("its weight or its bias has an unusual shape")

        kind, groups, geometry = "affine", 1, {}
        if call.function in CONVOLUTIONS:
            kind = "deconv" if "transpose" in call.function else "conv"
            (groups,) = fixed([given.get("groups", 1)])
            if names_in([given.get(name) for name in _GEOMETRY]) or given.get("output_size"):
                # On other inputs they may be anything, so assume the worst.
                geometry = {"padding": 1 if kind == "conv" else -1}
            else:
                geometry = geometry_of(given, kind, weight.ndim - 2)
        layout, axis = Layout.of("pytorch", kind, groups=groups), 1 - weight.ndim
        # Under autocast, a layer runs in a narrower type than that of its weight.
        types = [
            seen.output_type
            for seen in self.seen.get(path, ())
            if seen.output_type and seen.output_type.is_floating_point
        ]
        narrowest = min(
            types, key=lambda dtype: -torch.finfo(dtype).eps, default=module.weight.dtype
        )
        runs_in = as_floats(to_array(torch.empty(0, dtype=narrowest)), "output").dtype
        layer = _SharedLayer(
            weight, bias, layout, weight.dtype, axis, axis, geometry, compute_dtype=runs_in
        )
        value = self.graph.values[given["input"].name]
        if kind == "affine" and value.shape and value.shape[-1] is None:
            value.shape = with_length(value.shape, -1, layer.inputs)
        return self._layers.setdefault((path, kind, groups, repr(geometry)), layer)

    def _norm(self, source: fx.Node, path: str) -> Scaling:
        module, parts = self.program.modules[path], self.program.parts[path]
        gamma, beta, mean, var = (_array(module, name) for name in (*ARRAYS[2:], *ARRAYS[:2]))
        if mean is None or var is None:
            raise FoldError("it has no running statistics, and so uses those of each batch")
        if module.training:
            raise FoldError("it is in training mode, until you call model.eval()")
        if not isinstance(x := source.args[0], fx.Node):
            raise FoldError("its input is no tensor")
        seen = self._seen(source, path, x, channels=True)
        if any(each.input_type != each.output_type for each in self.seen[path]):
            raise FoldError("it changes the type of its input")
        if seen.rank not in parts.ranks or seen.channels not in (None, len(mean)):
            raise FoldError("on this input it is no plain batch norm")
        norm = Norm(
            source,
            np.ones_like(mean) if gamma is None else gamma,
            np.zeros_like(mean) if beta is None else beta,
            mean,
            var,
            float(parts.eps),
            adjustable=gamma is not None and beta is not None and not pruned(module),
        )
        shape = self.graph.shape(x.name)
        return Scaling.of_norm(norm, from_end(1, shape), shape)


def _array(module: nn.Module, name: str) -> Array | None:
    if isinstance(getattr(type(module), name, None), property):
        raise FoldError(f"its {name} is computed by a property")
    tensor: torch.Tensor | None = getattr(module, name, None)
    if name in pruned(module):  # the attribute itself is as old as the last call
        tensor = getattr(module, f"{name}_orig") * getattr(module, f"{name}_mask")
    return None if tensor is None else as_floats(to_array(tensor), name)
