"""A model's own functions, and what a call to one stands for."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import onnx
from onnx import helper

from ...algebra import FoldError
from . import protos

Key: TypeAlias = tuple[str, str, str]

# A few functions that each call the next one twice stand for any number of nodes.
MOST_NODES = 2**20
DEEPEST = 64


def key_of(item: onnx.NodeProto | onnx.FunctionProto) -> Key:
    return item.domain, getattr(item, "op_type", item.name), item.overload


class Functions:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._all = {key_of(function): function for function in model.functions}
        self._measures: dict[Key, tuple[int, int]] = {}
        if self._all and self._measure(model.graph, 0)[0] > MOST_NODES:
            raise FoldError(f"the model's functions stand for more than {MOST_NODES:,} nodes")

        self._uncalled = self._all.keys() - self._measures.keys()
        self.opsets: dict[str, int] = {}
        for owner in (*reversed(model.functions), model):
            self.opsets |= protos.opsets(owner)
        self._portable = {key for key in self._measures if self._is_portable(self._all[key])}
        self.expanded: set[Key] = set()

    def can_expand(self, node: onnx.NodeProto) -> bool:
        return bool(self._portable) and key_of(node) in self._portable

    def expand(self, call: onnx.NodeProto, fresh: Callable[[str], str]) -> Iterator[onnx.NodeProto]:
        """Yield nodes that do what `call` does, with `fresh` names for the values between them."""
        self.expanded.add(key_of(call))
        function, prefix = self._all[key_of(call)], protos.name_of(call)
        names = dict.fromkeys(("", *function.input), "")
        names |= zip(function.input, call.input, strict=False)
        copies = []
        for inner, outer in zip(function.output, call.output, strict=False):
            if outer and names.setdefault(inner, outer) != outer:  # an input, or returned twice
                copies.append(helper.make_node("Identity", [names[inner]], [outer]))
        attributes = {entry.name: entry for entry in (*function.attribute_proto, *call.attribute)}

        def rename(name: str) -> str:
            if name not in names:
                names[name] = fresh(f"{prefix}/{name}")
            return names[name]

        for node in map(protos.copy_of, function.node):
            if node.name:
                node.name = fresh(f"{prefix}/{node.name}")
            _bind(node, rename, attributes)
            yield from self.expand(node, fresh) if self.can_expand(node) else [node]
        yield from copies

    def import_opsets(self) -> None:
        """Let the model use the operators that only its functions did."""
        for domain in sorted(self.opsets.keys() - protos.opsets(self._model).keys()):
            self._model.opset_import.add(domain=domain, version=self.opsets[domain])

    def drop_unused(self) -> None:
        """Delete the functions that have lost their last caller."""
        needed = set(self._uncalled)
        pending: list[protos.Body] = [self._model.graph, *protos.training_graphs(self._model)]
        pending += (self._all[key] for key in needed)
        for body in pending if self._all else ():
            called = set(self._calls(body)) - needed
            needed |= called
            pending += (self._all[key] for key in called)
        if unused := sum(key_of(function) not in needed for function in self._model.functions):
            self._model.functions.sort(key=lambda function: key_of(function) not in needed)
            del self._model.functions[-unused:]

    def _calls(self, body: protos.Body) -> Iterable[Key]:
        return (key for key in map(key_of, protos.nodes_within(body)) if key in self._all)

    def _measure(self, body: protos.Body, depth: int) -> tuple[int, int]:
        """Return how many nodes the calls in `body` stand for, and how deep they go."""
        nodes = height = 0
        for key in self._calls(body):
            if depth + self._measures.get(key, (0, 1))[1] > DEEPEST:
                raise FoldError(f"the model's functions recurse, or nest over {DEEPEST} deep")
            if key not in self._measures:
                inner, below = self._measure(self._all[key], depth + 1)
                own = sum(1 for _ in protos.nodes_within(self._all[key]))
                self._measures[key] = own + inner, below + 1
            nodes, height = nodes + self._measures[key][0], max(height, self._measures[key][1])
        return nodes, height

    def _is_portable(self, function: onnx.FunctionProto) -> bool:
        """Whether its nodes would mean the same in the main graph, and can be measured."""
        own = self.opsets | protos.opsets(function)
        for node in protos.nodes_within(function):
            if any(e.ref_attr_name and e.type in (e.GRAPH, e.GRAPHS) for e in node.attribute):
                return False
            domain = protos.domain_of(node)
            if len(versions := {own.get(domain, 0), self.opsets.get(domain, 0)}) > 1:
                try:
                    schemas = [onnx.defs.get_schema(node.op_type, v, domain) for v in versions]
                except (onnx.defs.SchemaError, TypeError):
                    return False
                if schemas[0].since_version != schemas[1].since_version:
                    return False
        return bool(function.domain)


def _bind(
    node: onnx.NodeProto, rename: Callable[[str], str], attributes: dict[str, onnx.AttributeProto]
) -> None:
    """Give a function's node the values and attributes of one call."""
    node.input[:], node.output[:] = map(rename, node.input), map(rename, node.output)
    for graph in protos.bodies(node):
        stored = (protos.parts(tensor)[0] for tensor in protos.initializers(graph))
        for entry in (*graph.input, *graph.output, *graph.value_info, *stored):
            entry.name = rename(entry.name)
        for inner in graph.node:
            _bind(inner, rename, attributes)

    unset = set()
    for entry in node.attribute:
        if entry.ref_attr_name in attributes:
            name = entry.name
            entry.CopyFrom(attributes[entry.ref_attr_name])
            entry.name = name
        elif entry.ref_attr_name:
            unset.add(entry.name)
    protos.drop(node.attribute, unset.__contains__)
