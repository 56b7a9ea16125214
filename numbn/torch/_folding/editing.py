"""From a watched run to changes of the model's own modules.

The rules fold each call of a module by itself. A module whose calls then disagree is ruled out, and
the rules start again. The changes are tried on a copy before the model gets them.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from torch import fx, nn

from ..._folding.algebra import Array, FoldError
from ..._folding.rules import Folded, Graph, Kept, Layer, Node, Report, Scaling, apply_rules
from .calls import LAYERS, is_layer
from .modules import check_fits, copied, is_compiled, tensor_like, why_sealed
from .read import read
from .remains import Parts, take_out
from .sites import Sites, key
from .steps import matched, steps_of
from .watching import watch

Objections: TypeAlias = dict[str, str]  # why these modules must stay as they are
Arrays: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class ExampleReport(Report):
    """The report of a fold that followed one example."""

    def __str__(self) -> str:
        return f"exact on the paths that the example took\n{super().__str__()}"


@dataclass
class Edit:
    """What becomes of the modules at these paths."""

    arrays: dict[str, Arrays] = field(default_factory=dict)  # a new weight and bias
    removed: dict[str, Parts] = field(default_factory=dict)
    contiguous: set[str] = field(default_factory=set)  # the removed norms that must still copy

    def apply(self, model: nn.Module) -> None:
        tensors = []  # all are made first, in case memory runs out
        for path, arrays in self.arrays.items():
            module: Any = model.get_submodule(path)
            weight = module.weight
            for name, array in arrays.items():
                old = getattr(module, name)
                is_buffer = name in module._buffers
                trained = None if is_buffer else (weight if old is None else old).requires_grad
                tensors.append(
                    (module, name, tensor_like(array, old, weight.device, trained=trained))
                )
        for module, name, tensor in tensors:
            setattr(module, name, tensor)
        for path, parts in self.removed.items():
            take_out(model.get_submodule(path), parts, contiguous=path in self.contiguous)


class Editor:
    """Finds the edit for `model` and one call of it. It changes neither."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if is_compiled(model):
            raise FoldError(f"the model {why_sealed(model)}")
        check_fits(model, *args, **kwargs)
        self.model, self._example = model, (args, kwargs)
        self.watch = watch(model, copied(model), args, kwargs, "on the example inputs")
        self.watch.run.note_changes(model, self.watch.model)
        self._steps = steps_of(self.watch)  # before the sites rewrite frozen norms
        self.sites = Sites(model, self.watch)
        self.layers: dict[str, Layer] = {}  # as last proposed
        self._viewed = _viewed(self.watch.graph)

    def rule_out(self, objections: Objections) -> bool:
        self.sites.obstacles |= objections
        return bool(objections)

    def propose(self) -> tuple[Edit, Report]:
        """Fold as much as the rules can, without the modules that are ruled out."""
        while True:
            graph = read(self.watch)
            for node in graph:
                self._restrict(node)
            report = apply_rules(graph, partial=False, offer_partial=False)
            edit, objections = self._collect(graph, report)
            if not self.rule_out(objections):
                return edit, self._by_module(report)

    def try_out(self, edit: Edit) -> Objections:
        """Check on a copy that the same functions run, less the norms, and on the new arrays."""
        if not edit.removed:
            return {}
        model = copied(self.model)
        edit.apply(model)
        again = watch(self.model, model, *self._example, "without its norms")

        gone = {node for path in edit.removed for node in self.sites.normalizing[path]}
        rebuilt = {path for path, parts in edit.removed.items() if parts.rest is None}
        objections = {}
        for old, new in matched(self._steps, steps_of(again), gone, rebuilt):
            path = self.sites.owners.get(old)
            if path in self.sites.layers and path in edit.arrays:
                arrays = {again.attributes.get(key(path, name)) for name in edit.arrays[path]}
                if not arrays <= set(new.all_input_nodes):
                    objections[path] = "its forward would not use a new weight or bias"
        return objections

    def _restrict(self, node: Node) -> None:
        """Leave the rules only the layers and norms that can be changed."""
        path = self.sites.owners.get(node.source)
        if path in self.sites.norms:
            node.listed_as = "norm"
        elif node.listed_as == "vector product":
            node.listed_as = None

        reason = ""
        if node.op in (*LAYERS, "batch_norm"):
            reason = self.sites.obstacles.get(self.watch.scopes[node.source], "")
        if path is None and isinstance(node.role, Layer):
            reason = reason or "it does not use the weight and bias of one module as they are"
        elif path is None and isinstance(node.role, Scaling):
            reason = reason or "it is written out in a forward, which cannot be changed"
        if reason:
            node.role, node.obstacle = None, reason

    def _collect(self, graph: Graph, report: Report) -> tuple[Edit, Objections]:
        nodes = {node.source: node for node in graph.nodes}
        absorbed = {follower for node in graph.nodes for follower in node.absorbed}
        taken: dict[str, Counter[str]] = defaultdict(Counter)  # the norms that went into each
        for entry in report.folded:
            for path in entry.into:
                taken[path][entry.norm] += 1

        edit, objections = Edit(), Objections()
        for path, calls in (self.sites.layers | self.sites.norms).items():
            first, *others = (
                None if nodes[call].removed or nodes[call] in absorbed else _new_arrays(nodes[call])
                for call in calls
            )
            module = self.sites.modules[path]
            if not all(same_arrays(first, other) for other in others):
                objections |= _settle(path, len(calls), taken[path])
            elif first is None:
                edit.removed[path] = self.sites.parts[path]
                if any(map(self._needs_its_copy, calls)):
                    edit.contiguous.add(path)
            elif first and isinstance(role := nodes[calls[0]].role, Layer):
                edit.arrays[path], self.layers[path] = first, role
            elif first and any(getattr(module, name, None) is None for name in first):
                objections[path] = (
                    "no layer takes it, and it has no weight and bias to take the next norm"
                )
            elif first:
                edit.arrays[path] = first
        return edit, objections

    def _needs_its_copy(self, norm: fx.Node) -> bool:
        """A view further on may need the strides that the norm gave its input."""
        x, y = (self.watch.run.tensors[node] for node in (norm.all_input_nodes[0], norm))
        return norm in self._viewed and y.is_contiguous and not x.is_contiguous

    def _by_module(self, report: Report) -> Report:
        """List each norm once, however often it was called."""
        into: dict[str, dict[str, None]] = {}
        for entry in report.folded:
            into.setdefault(entry.norm, {}).update(dict.fromkeys(entry.into))
        kept = {entry.norm: entry.reason for entry in report.kept} | self.sites.unseen_norms()
        return ExampleReport(
            tuple(Folded(norm, tuple(layers)) for norm, layers in into.items()),
            tuple(Kept(norm, reason) for norm, reason in kept.items()),
        )


def _settle(path: str, calls: int, taken: Counter[str]) -> Objections:
    """Rule out a module whose calls disagree, unless that can save a norm that they all take."""
    odd = [norm for norm, count in taken.items() if count < calls]
    if 0 < len(odd) < len(taken):
        return dict.fromkeys(odd, f"only some calls of {path!r} would take it")
    return {path: f"it is called {calls} times, and the calls do not fold alike"}


def _new_arrays(node: Node) -> Arrays:
    if node.rewritten and isinstance(layer := node.role, Layer):
        return {"weight": layer.weight} | ({} if layer.bias is None else {"bias": layer.bias})
    if node.rewritten and isinstance(node.role, Scaling):
        norm = node.role.as_norm()
        return {"weight": norm.gamma, "bias": norm.beta}
    return {}


def same_arrays(first: Arrays | None, second: Arrays | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def _viewed(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes whose strides may reach a view. A layer's output has strides of its own."""
    viewed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.target in ("view", "view_as") or (node in viewed and not is_layer(node)):
            viewed.update(node.all_input_nodes)
    return viewed
