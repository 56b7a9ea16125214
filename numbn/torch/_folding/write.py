"""From the neutral view to a `torch.fx.GraphModule`."""

import copy
import functools
import operator
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from ..._folding.algebra import Array
from ..._folding.algebra.tensors import to_tensor
from ..._folding.rules import Graph, Layer, Node, Norm, Reshape, writing
from .calls import call_of
from .modules import tensor_like
from .running import Trace

_ATTRIBUTE_READERS = ("call_module", "get_attr")


class Writer(writing.Writer):
    """Never changes a module or a tensor, which others may share: it writes new ones."""

    def __init__(self, graph: Graph, model: Trace) -> None:
        super().__init__(graph, model)
        self._trace = model
        self._out = fx.Graph()
        self._device = torch.device("cpu")
        self._values = {
            node.name: self._out.placeholder(node.target)
            for node in model.graph.find_nodes(op="placeholder")
        }
        self._attributes: dict[str, Any] = {}
        self._parents: set[str] = set()
        for node in graph:
            if not node.rewritten and node.source.op in _ATTRIBUTE_READERS and self._is_used(node):
                path = node.source.target
                self._hold(path, functools.reduce(getattr, path.split("."), model.model))

    def begin(self, node: Node) -> None:
        self._device = self._trace.run.tensors[node.source].device

    def copy(self, node: Node) -> None:
        if not self._is_used(node):
            return
        written = self._out.node_copy(node.source, self._value)
        written.type = None  # an annotation would have to be importable
        if written.op == "call_method" and node.role == Reshape():
            # A view needs the strides that a norm, now gone, may have given its input.
            written.target = str(written.target).replace("view", "reshape")
        self._values[self.graph.final_name(node.source.name)] = written

    def layer(self, node: Node, layer: Layer, x: str, y: str) -> None:
        self._like(node.source, x, y, weight=layer.weight, bias=layer.bias)

    def norm(self, norm: Norm, x: str, y: str) -> None:
        statistics = {"running_mean": norm.mean, "running_var": norm.var}
        self._like(norm.source, x, y, weight=norm.gamma, bias=norm.beta, **statistics)

    def constant(self, array: Array, wish: str) -> str:
        name = self.graph.fresh_name(wish)
        tensor = to_tensor(array).to(self._device)
        self._values[name] = self._out.get_attr(self._store(name.replace("/", "_"), tensor))
        return name

    def apply(self, op: str, inputs: list[str], y: str, dtype: np.dtype[Any]) -> None:
        operands = tuple(self._values[name] for name in inputs)
        self._values[y] = self._out.call_function(getattr(operator, op), operands)

    def finish(self) -> fx.GraphModule:
        model, root = self._trace.model, nn.Module()
        for path, value in self._attributes.items():
            if not any(parent in self._attributes for parent in _parents(path)):
                _place(root, path, value)
        folded = fx.GraphModule(root, self._out, f"Folded{type(model).__name__}")
        for path in self._parents - self._attributes.keys() | {""}:
            if not any(parent in self._attributes for parent in _parents(path)):
                folded.get_submodule(path).training = model.training
        return folded

    def _like(self, source: fx.Node, x: str, y: str, **arrays: Array | None) -> None:
        """Write the call `source` with new arrays, under its old name where that is free."""
        call = call_of(source, self._trace.model)
        assert call is not None
        old = {name: self._trace.run.constants.get(v, v) for name, v in _tensors(call.arguments)}
        new = {
            name: self._tensor(name, array, old.get(name), old.get("weight"))
            for name, array in arrays.items()
            if array is not None
        }
        rest: tuple[Any, ...] = ()
        if call.module is None:
            scope = self._trace.scopes[source] or source.name
            given = {k: v for k, v in call.arguments.items() if k not in ("input", *arrays)}
            named = dict(fx.map_arg(given, self._value))
            for name, tensor in new.items():
                named[name] = self._out.get_attr(self._store(f"{scope}.{name}", tensor))
            target = source.target
        else:
            module = copy.deepcopy(call.module)
            for name, tensor in new.items():
                setattr(module, name, tensor)
            if "running_mean" in new:
                module.affine = True  # type: ignore[assignment]
            named = dict(
                fx.map_arg({k: v for k, v in source.kwargs.items() if k != "input"}, self._value)
            )
            target = self._store(str(source.target), module)
            rest = fx.map_arg(source.args[1:], self._value)
        self._values[y] = self._out.create_node(source.op, target, (self._values[x], *rest), named)

    def _tensor(self, name: str, array: Array, old: Any, weight: Any) -> torch.Tensor:
        trained = any(t.requires_grad for t in (old, weight) if t is not None)
        return tensor_like(array, old, self._device, trained=None if "running" in name else trained)

    def _store(self, wish: str, value: Any) -> str:
        path = wish
        while path in self._parents or self._attributes.keys() & {path, *_parents(path)}:
            path = self.graph.fresh_name(f"folded_{wish.replace('.', '_')}")
        self._hold(path, value)
        return path

    def _hold(self, path: str, value: Any) -> None:
        self._attributes[path] = value
        self._parents.update(_parents(path))

    def _value(self, source: fx.Node) -> fx.Node:
        return self._values[self.graph.final_name(source.name)]

    def _is_used(self, node: Node) -> bool:
        return node.source.op != "get_attr" or self.graph.uses[node.source.name] > 0


def _tensors(arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((k, v) for k, v in arguments.items() if isinstance(v, fx.Node | torch.Tensor))


def _parents(path: str) -> Iterator[str]:
    return accumulate(path.split(".")[:-1], lambda parent, name: f"{parent}.{name}")


def _place(owner: nn.Module, path: str, value: Any) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(owner, parent):
            owner.add_module(parent, nn.Module())
        owner = getattr(owner, parent)
    setattr(owner, name, value)
