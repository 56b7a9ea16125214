"""From a model's program to changes of the model's own modules.

The rules fold each call of a module by itself. A module whose calls then disagree is ruled out, and
the rules start again. So a fold that is made holds for every call, in every method.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import fx, nn

from ..._folding.algebra import Array
from ..._folding.rules import Folded, Graph, Kept, Layer, Node, Report, Scaling, apply_rules
from .example import Seen
from .modules import is_norm, key, pruned, release_from_numbn, tensor_like
from .program import Program
from .read import read
from .remains import Parts, take_out

Objections: TypeAlias = dict[str, str]  # why these modules must stay as they are
Arrays: TypeAlias = dict[str, Array]

GAINED = "bias_is_from_a_fold"  # an attribute of a layer whose stock form has no bias
ExampleReport = Report  # pickled reports of an earlier release name this


@dataclass
class Edit:
    """What becomes of the modules at these paths."""

    arrays: dict[str, Arrays] = field(default_factory=dict)  # a new weight and bias
    removed: dict[str, Parts] = field(default_factory=dict)
    shifts: dict[str, Array | None] = field(default_factory=dict)  # see `take_out`
    contiguous: set[str] = field(default_factory=set)  # the removed norms that must still copy

    def apply(self, model: nn.Module) -> None:
        tensors = []  # all are made first, in case memory runs out
        for path, arrays in self.arrays.items():
            module: Any = model.get_submodule(path)
            weight = module.weight_orig if "weight" in pruned(module) else module.weight
            for name, array in arrays.items():
                stored = f"{name}_orig" if name in pruned(module) else name
                old = getattr(module, stored)
                like = weight if old is None else old
                trained = like.requires_grad if isinstance(like, nn.Parameter) else None
                tensors.append(
                    (module, stored, tensor_like(array, old, like.device, trained=trained))
                )
                if stored != name:  # the pruned values are zero already
                    tensors.append((module, name, tensors[-1][2].detach().clone()))
        for module, name, tensor in tensors:
            if getattr(module, name) is None:
                setattr(module, GAINED, True)
            setattr(module, name, tensor)
        for path, parts in self.removed.items():
            norm = model.get_submodule(path)
            take_out(norm, parts, self.shifts[path], contiguous=path in self.contiguous)
        if self.removed:
            release_from_numbn(model)


class Editor:
    """Finds the edit for a program, whose modules are called as in `seen`."""

    def __init__(self, program: Program, seen: dict[str, set[Seen]]) -> None:
        self.program, self.seen = program, seen
        self.layers: dict[str, Layer] = {}  # as last proposed
        self._viewed = _viewed(program)
        self._position = {node: index for index, node in enumerate(program.graph.nodes)}

    def rule_out(self, objections: Objections) -> bool:
        self.program.obstacles |= objections
        return bool(objections)

    def propose(self) -> tuple[Edit, Report]:
        """Fold as much as the rules can, without the modules that are ruled out."""
        while True:
            graph = read(self.program, self.seen)
            scalings = {n.name: n.role for n in graph if isinstance(n.role, Scaling)}
            report = apply_rules(graph, partial=False, offer_partial=False)
            edit, objections = self._collect(graph, report)
            report = self._by_module(report)
            if not self.rule_out(objections or self._leaving_their_module(report)):
                edit.shifts = self._shifts(edit, report, scalings)
                return edit, report

    def follows(self, norm: str, layer: str) -> bool:
        """Tell whether `norm` is called after `layer`."""
        calls = (
            self.program.norms[norm],
            self.program.layers.get(layer) or self.program.norms[layer],
        )
        return self._position[calls[0][0]] > self._position[calls[1][0]]

    def _collect(self, graph: Graph, report: Report) -> tuple[Edit, Objections]:
        nodes = {node.source: node for node in graph.nodes}
        absorbed = {follower for node in graph.nodes for follower in node.absorbed}
        taken: dict[str, Counter[str]] = defaultdict(Counter)  # the norms that went into each
        for entry in report.folded:
            for path in entry.into:
                taken[path][entry.norm] += 1
        reasons = {entry.norm: entry.reason for entry in report.kept}

        edit, objections = Edit(), Objections()
        for path, calls in (self.program.layers | self.program.norms).items():
            first, *others = (
                None if nodes[call].removed or nodes[call] in absorbed else _new_arrays(nodes[call])
                for call in calls
            )
            if not all(same_arrays(first, other) for other in others):
                objections |= self._settle(path, calls, taken[path], reasons.get(path))
            elif first is None:
                edit.removed[path] = self.program.parts[path]
                if any(seen.copies for seen in self.seen[path]) and self._viewed & set(calls):
                    edit.contiguous.add(path)  # a view further on may need those strides
            elif first:
                edit.arrays[path] = first
                if isinstance(role := nodes[calls[0]].role, Layer):
                    self.layers[path] = role
        return edit, objections

    def _settle(
        self, path: str, calls: list[fx.Node], taken: Counter[str], reason: str | None
    ) -> Objections:
        """Say what to rule out when the calls of the module at `path` do not fold alike.

        If one norm folds into all its calls and another into only some, the latter is enough.
        """
        odd = [norm for norm, count in taken.items() if count < len(calls)]
        if 0 < len(odd) < len(taken):
            return dict.fromkeys(odd, f"only some calls of {path!r} would take it")
        methods = ", ".join(dict.fromkeys(f"{self.program.methods[call]}()" for call in calls))
        why = f"it is called {len(calls)} times, by {methods}, and the calls do not fold alike"
        return {path: why if reason is None else f"{why}. {reason}"}

    def _leaving_their_module(self, report: Report) -> Objections:
        """Rule out each norm that would move forward out of its parent, such as a backbone."""
        objections = {}
        for entry in report.folded:
            parent = entry.norm.rpartition(".")[0]
            for layer in entry.into:
                is_inside = not parent or layer.startswith(f"{parent}.")
                if not is_inside and not self.follows(entry.norm, layer):
                    why = f"moving it into {layer!r} would change the output of {parent!r}"
                    objections[entry.norm] = why
        return objections

    def _shifts(
        self, edit: Edit, report: Report, scalings: dict[str, Scaling]
    ) -> dict[str, Array | None]:
        """Find the shift that each removed norm saves among its neutral arrays.

        A stock model that loads the folded state drops the biases that layers have gained, so its
        norms must add them. The shift is None where no norm can do that.
        """
        program, into = self.program, {entry.norm: entry.into for entry in report.folded}
        gained = {
            path: arrays["bias"]
            for path, arrays in edit.arrays.items()
            if "bias" in arrays and program.modules[path].bias is None
        }
        # A norm that gets the outputs of its layers as they are, side by side, adds their biases.
        shifts: dict[str, Array | None] = {}
        owners = {call: path for path, calls in program.layers.items() for call in calls}
        for norm in edit.removed:
            first, *others = ([*map(owners.get, _joined(call))] for call in program.norms[norm])
            if set(first) == set(into[norm]) and all(other == first for other in others):
                biases = [gained.get(p, np.zeros(self.layers[p].outputs)) for p in first if p]
                if sum(map(len, biases)) == scalings[norm].map.shift.size:
                    shifts[norm] = np.concatenate([bias.astype(np.float64) for bias in biases])

        # Any other gained bias can be saved only by the one norm that folded into that layer.
        left = gained.keys() - {layer for norm in shifts for layer in into[norm]}
        takers = Counter(layer for layers in into.values() for layer in layers)
        for norm in edit.removed.keys() - shifts.keys():
            (layer, *more), own = into[norm], scalings[norm].map
            if left.isdisjoint(into[norm]):
                shifts[norm] = np.zeros(own.shift.shape)
            elif (
                more or takers[layer] > 1 or len(program.norms[norm]) != len(program.layers[layer])
            ):
                shifts[norm] = None
            elif self.follows(norm, layer):
                shifts[norm] = gained[layer] if gained[layer].size == own.shift.size else None
            else:
                is_own = own.scale.all() and not takers[norm]  # no other norm has merged into it
                shifts[norm] = own.shift / own.scale if is_own else None

        # If an earlier fold gave the layer its bias, that fold's saved shift is now out of date.
        again = [n for n in shifts if any(hasattr(program.modules[p], GAINED) for p in into[n])]
        return shifts | dict.fromkeys(again)

    def _by_module(self, report: Report) -> Report:
        """List each norm once, however often it is called."""
        into: dict[str, dict[str, None]] = {}
        for entry in report.folded:
            into.setdefault(entry.norm, {}).update(dict.fromkeys(entry.into))
        kept = {entry.norm: entry.reason for entry in report.kept}
        used = {node.target for node in self.program.graph.find_nodes(op="get_attr")}
        for path, module in self.program.modules.items():
            if is_norm(module) and path not in self.program.norms:
                kept[path] = _why_not_called(
                    self.program.obstacles.get(path), module, key(path, "running_var") in used
                )
        return Report(
            tuple(Folded(norm, tuple(layers)) for norm, layers in into.items()),
            tuple(Kept(norm, reason) for norm, reason in kept.items()),
        )


def _joined(norm: fx.Node) -> tuple[Any, ...]:
    """Return the input of a norm's call, or the parts of it if it is a concatenation."""
    x: Any = norm.args[0]
    return x.args[0] if x.target in (torch.cat, torch.concat) and x.args else (x,)


def _why_not_called(obstacle: str | None, norm: nn.Module, is_read: bool) -> str:
    if type(norm) is nn.Module or type(norm).__module__.startswith("torch.export"):
        return "it only holds the arrays of an exported program, so fold before exporting"
    if obstacle:
        return obstacle
    if is_read:
        return "a forward applies its arrays without calling it, and that code cannot be changed"
    return "no method of the model calls it, with the settings that the model has now"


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
    return first.keys() == second.keys() and all(
        first[name] is second[name] or np.array_equal(first[name], second[name]) for name in first
    )


def _viewed(program: Program) -> set[fx.Node]:
    """Return the nodes whose strides may reach a view. A layer's output has strides of its own."""
    layers = {call for calls in program.layers.values() for call in calls}
    viewed: set[fx.Node] = set()
    for node in reversed(program.graph.nodes):
        if node.target in ("view", "view_as") or (node in viewed and node not in layers):
            viewed.update(node.all_input_nodes)
    return viewed
