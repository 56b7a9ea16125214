"""From a watched run to changes of the model's own modules.

The rules fold each call of a module by itself. A module whose calls then disagree is ruled out, and
the rules start again. The changes are tried on a copy before the model gets them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import fx, nn

from ..._folding.algebra import Array, FoldError
from ..._folding.rules import Folded, Graph, Kept, Layer, Node, Report, Scaling, apply_rules
from .calls import LAYERS, call_of
from .modules import check_fits, copied, is_compiled, tensor_like, why_sealed
from .read import read
from .remains import Parts, take_out
from .sites import Sites, key
from .watching import Watch, watch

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
        self.watch = watch(
            model, copied(model), args, kwargs, "the model fails on the example inputs"
        )
        self.watch.run.note_changes(model, self.watch.model)
        self._steps = list(_steps(self.watch))
        self.sites = Sites(model, self.watch)
        self.layers: dict[str, Layer] = {}  # as last proposed
        self._viewed = _viewed(self.watch)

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
            edit, objections = self._collect(graph)
            if not self.rule_out(objections):
                return edit, self._by_module(report)

    def try_out(self, edit: Edit) -> Objections:
        """Check on a copy that the same functions run, less the norms, and on the new arrays.

        Outputs are not compared: rounding alone can reorder a detector's boxes.
        """
        if not edit.removed:
            return {}
        model = copied(self.model)
        edit.apply(model)
        again = watch(self.model, model, *self._example, "the model fails without its norms")

        gone = {node for path in edit.removed for node in self.sites.normalizing[path]}
        ours = {path for path, parts in edit.removed.items() if parts.rest is None}
        before = [s for s in self._steps if s.node not in gone and s.scope not in ours]
        ours |= {key(path, "act") for path in ours}
        after = [step for step in _steps(again) if step.scope not in ours]
        if [step.name for step in before] != [step.name for step in after]:
            raise FoldError(
                "the model runs other functions without its norms, as if it asked for their "
                "classes or for its layers' biases. numbn.torch.fold makes a copy that does not ask"
            )
        objections = {}
        for old, new in zip(before, after, strict=True):
            if (
                path := self.sites.owners.get(old.node)
            ) in edit.arrays and path in self.sites.layers:
                arrays = {again.attributes.get(key(path, name)) for name in edit.arrays[path]}
                if not arrays <= set(new.node.all_input_nodes):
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

    def _collect(self, graph: Graph) -> tuple[Edit, Objections]:
        nodes = {node.source: node for node in graph.nodes}
        absorbed = {follower for node in graph.nodes for follower in node.absorbed}
        edit, objections = Edit(), {}
        for path, calls in (self.sites.layers | self.sites.norms).items():
            first, *others = (
                None if nodes[call].removed or nodes[call] in absorbed else _new_arrays(nodes[call])
                for call in calls
            )
            module = self.sites.modules[path]
            if not all(same_arrays(first, other) for other in others):
                objections[path] = (
                    f"it is called {len(calls)} times, and the calls do not fold alike"
                )
            elif first is None:
                edit.removed[path] = self.sites.parts[path]
                if any(map(self._needs_its_copy, calls)):
                    edit.contiguous.add(path)
            elif first and isinstance(role := nodes[calls[0]].role, Layer):
                edit.arrays[path], self.layers[path] = first, role
            elif first and any(getattr(module, name, None) is None for name in first):
                objections[path] = (
                    "it is no layer's neighbour, and has no weight and bias for another norm"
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


class _Step(NamedTuple):
    node: fx.Node
    scope: str
    name: str


def _steps(watch: Watch) -> Iterator[_Step]:
    """Yield the calls that make a tensor from the inputs, except those that only copy."""
    varying = set()
    for node in watch.graph.nodes:
        if node.op == "placeholder" or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            if node in watch.scopes and node in watch.run.tensors and node.target != "contiguous":
                yield _Step(node, watch.scopes[node], getattr(node.target, "__name__", node.target))


def _viewed(watch: Watch) -> set[fx.Node]:
    """Return the nodes whose strides may reach a view. A layer's output has strides of its own."""
    viewed: set[fx.Node] = set()
    for node in reversed(watch.graph.nodes):
        call = call_of(node, watch.model)
        if node.target in ("view", "view_as") or (
            node in viewed and not (call and call.function in LAYERS)
        ):
            viewed.update(node.all_input_nodes)
    return viewed
