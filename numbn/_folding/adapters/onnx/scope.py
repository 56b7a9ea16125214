"""One graph of a model, as nodes and values with no roles yet."""

from collections import Counter
from collections.abc import Iterator

import onnx

from ...algebra import FoldError
from ...rules import Graph, Node
from . import protos
from .functions import Functions
from .model import Model

# The nodes that stand for values which no operator makes.
INITIALIZER, DEFAULT, CAPTURE = "initializer", "input with a default", "outer value"


class Scope:
    """The main graph, a function, or a subgraph of the scope `outer`.

    With `functions`, each call gives way to the nodes that it stands for, so that a fold can reach
    into and out of it.
    """

    def __init__(
        self,
        model: Model,
        body: protos.Body,
        outer: "Scope | None" = None,
        functions: Functions | None = None,
    ) -> None:
        self.model, self.body, self.outer, self.functions = model, body, outer, functions
        self.is_main = outer is None and isinstance(body, onnx.GraphProto)
        self.opsets: dict[str, int] = protos.opsets(model.proto)
        if outer:
            self.opsets = outer.opsets
        elif functions:
            self.opsets = functions.opsets
        elif isinstance(body, onnx.FunctionProto):
            self.opsets |= protos.opsets(body)
        self.opset = self.opsets.get("", protos.OLDEST_OPSET)

        self.calls: dict[Node, Node] = {}  # the call that a node is part of
        self.edited: set[Node] = set()  # the nodes whose subgraphs have changed
        self.types: dict[str, int] = {}
        self.unsure: set[str] = set()  # values whose shapes may be stale

        nodes = [*self._sources(), *map(_node, body.node)]
        self.graph: Graph = self._connect(nodes, outer.graph if outer else None)
        training = protos.training_graphs(model.proto) if self.is_main else []
        if outer is None:
            for graph in (*protos.subgraphs(body.node), *training):
                self.graph.taken_names.update(protos.names_defined(graph))
        if functions and any(map(functions.can_expand, body.node)):
            self._expand_calls(functions)
        for name in (*map(protos.entry_name, body.output), *protos.captures(training)):
            self.graph.keep_output(name)

    def _sources(self) -> Iterator[Node]:
        """Yield a node for each stored or captured value, to evaluate and remove like any other."""
        proto, variables = self.model.proto, set[str]()
        if not (self.is_main and protos.lists_initializers_as_inputs(proto)):
            variables.update(map(protos.entry_name, self.body.input))
        for info in proto.training_info if self.is_main else ():
            variables.update(e.key for e in (*info.initialization_binding, *info.update_binding))
        for tensor in protos.initializers(self.body):
            name = protos.entry_name(tensor)
            yield Node(name, DEFAULT if name in variables else INITIALIZER, tensor, [], [name])
        for name in dict.fromkeys(protos.captures([self.body]) if self.outer else ()):
            yield Node(name, CAPTURE, None, [], [name])

    def _connect(self, nodes: list[Node], other: Graph | None) -> Graph:
        """Make a graph of `nodes`, whose fresh names will differ from those in `other`."""
        stored = {node.name for node in nodes if node.op in (INITIALIZER, DEFAULT)}
        graph = Graph(nodes, set(map(protos.entry_name, self.body.input)) - stored)
        if other:
            graph.share_names(other)
        for node in nodes:
            for name in protos.captures(bodies(node)):
                graph.values[name].pinned = "is used by a subgraph"
            if node.op == "CastLike" and len(set(node.reads)) == 2:  # no fold changes a type
                del graph.values[node.reads[1]].consumers[node]
        return graph

    def _expand_calls(self, functions: Functions) -> None:
        nodes, ignored = [], Counter[str]()
        for node in self.graph:
            parts = []
            if isinstance(node.source, onnx.NodeProto) and functions.can_expand(node.source):
                try:
                    parts = list(map(_node, functions.expand(node.source, self.graph.fresh_name)))
                except (TypeError, ValueError):
                    raise FoldError(f"the graph is corrupt: {node} is malformed") from None
            if parts:
                self.calls |= dict.fromkeys(parts, node)
                ignored.update(set(node.reads).difference(*(part.reads for part in parts)))
            nodes += parts or [node]
        self.graph = self._connect(nodes, self.graph)
        self.graph.uses += ignored  # a call that stays still names them


def bodies(node: Node) -> list[onnx.GraphProto]:
    return list(protos.bodies(node.source)) if isinstance(node.source, onnx.NodeProto) else []


def _node(source: onnx.NodeProto) -> Node:
    op = protos.op_of(source)
    return Node(
        protos.name_of(source),
        op,
        source,
        [*filter(None, source.input), *protos.captures(protos.bodies(source))],
        list(filter(None, source.output)),
        reads_shapes_only=op in ("Shape", "Size"),
    )
