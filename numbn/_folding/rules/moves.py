"""The rules of folding.

A rule takes a scaling node. It either changes the graph, or raises a FoldError with the reason and
changes nothing.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..algebra import FoldError, ScaleShift, ShiftError, rounded
from . import paths
from .report import Folded, Kept, Report
from .roles import CappedRelu, Clamp, Layer, Role, Scaling, along
from .view import Graph, Node, Value

Rule = Callable[[Graph, Node, Scaling], list[Node]]  # returns the nodes that took the scaling in


def apply_rules(graph: Graph, *, partial: bool, offer_partial: bool = True) -> Report:
    """Fold until nothing changes. With `offer_partial`, a reason may propose a partial fold."""
    rules: dict[Rule, str] = {into_producers: "Before it", into_consumer: "After it"}
    if partial:
        rules[scale_into_consumer] = "After it"
    folded: dict[Node, list[Folded]] = {}
    refusals: dict[Node, dict[str, str]] = {}

    def sweep(rule: Rule) -> bool:
        changed = False
        # Backwards, so that the scalings on one path pool before any of them touches a weight.
        for node in reversed(graph.nodes):
            if node.removed or not isinstance(node.role, Scaling):
                continue
            try:
                targets = rule(graph, node, node.role)
            except FoldError as refusal:
                refusals.setdefault(node, {})[rules[rule]] = _reason(refusal, offer_partial)
                continue
            changed = True
            into, stays = tuple(target.name for target in targets), not node.removed
            folded.setdefault(node, []).extend(Folded(n, into, stays) for n in _norms_in(node))
            for part in (node, *node.absorbed):
                part.listed_as = None
        return changed

    with np.errstate(all="ignore"):  # rounding refuses an overflow
        merge_neighbours(graph)
        while any(sweep(rule) for rule in rules):
            pass
    for node in graph.nodes:
        if node.rewritten or node.removed:  # so what it absorbed loses its inner values
            _mark_changed(follower.inputs[0] for follower in node.absorbed)

    kept = []
    for node in graph:
        if (node.role or node.obstacle) and (norms := _norms_in(node)):
            sides = (f"{side}: {reason}." for side, reason in refusals.get(node, {}).items())
            kept.append(Kept(norms[0], node.obstacle or " ".join(sides)))
            folded.setdefault(node, []).extend(Folded(norm, (norms[0],)) for norm in norms[1:])
    in_order = (entry for node in graph.nodes for entry in folded.get(node, ()))
    return Report(tuple(in_order), (*kept, *graph.out_of_reach))


def merge_neighbours(graph: Graph) -> None:
    """Let each scaling absorb those right after it, and each layer the node that adds its bias."""
    for node in graph:
        if isinstance(scaling := node.role, Scaling):
            with suppress(FoldError):
                producer = paths.sole_producer(node.inputs[0])
                match producer.role:
                    case Scaling() as first:
                        merged = first.then(scaling)
                        graph.absorb(producer, node, merged)
                        producer.rewritten = merged.size < 1 + len(producer.absorbed)
                    case Layer(separate_bias=True, bias=None) as layer if _is_bias(scaling, layer):
                        bias = np.broadcast_to(scaling.map.shift, layer.outputs)
                        graph.absorb(producer, node, replace(layer, bias=bias))


def into_producers(graph: Graph, node: Node, scaling: Scaling) -> list[Node]:
    """Fold into the layers or scalings that make the input, through whatever lets it pass."""
    changes: dict[Node, Role] = {}
    parts, values = paths.producers(node, scaling)
    for producer, part in parts.items():
        match role := producer.role:
            case Layer():
                changes[producer] = role.before(part.map)
            case Scaling():
                changes[producer] = role.then(part)

    for target, new_role in changes.items():
        _rewrite(target, new_role)
        if isinstance(new_role, Scaling) and _norms_in(node):
            target.listed_as = target.listed_as or "vector product"
    _mark_changed(values)
    graph.remove_keeping_output(node)
    return list(changes)


def into_consumer(graph: Graph, node: Node, scaling: Scaling) -> list[Node]:
    """Fold into the layer that reads the output, through transparent nodes, where that is exact."""
    consumer, layer, channels, clamps, paddings, values = paths.consumer(node, scaling)
    if clamps:
        clamp = next(iter(clamps))
        raise FoldError(f"{clamp} is in the way. A partial fold can move a positive scale past it")
    if paddings:
        raise ShiftError(paths.zeros_in(paddings[0]))
    _rewrite(consumer, layer.after(channels.pick(scaling).map))
    _mark_changed(values)
    graph.remove_keeping_input(node)
    return [consumer]


def scale_into_consumer(graph: Graph, node: Node, scaling: Scaling) -> list[Node]:
    """Move the scale alone into the layer that reads the output, through padding and clamps."""
    if not scaling.scales:
        raise FoldError("it has no scale to move")
    consumer, layer, channels, clamps, _, values = paths.consumer(node, scaling)
    layer, shifts = layer.scaled_by(channels.pick(scaling).map, "relu" if clamps else None)
    changes: dict[Node, Role] = {consumer: layer}

    for clamp, at_clamp in clamps.items():
        assert isinstance(clamp.role, Clamp)
        if clamp.role.limit < math.inf:
            here = at_clamp.placed(clamp.output.shape).pick(scaling)
            cap = rounded(clamp.role.limit / here.map.scale, layer.dtype, "cap")
            changes[clamp] = CappedRelu(along(cap, here.axis))

    shift = np.zeros(scaling.map.shift.shape)
    shift.flat[channels.index] = rounded(shifts, layer.dtype, "shift")
    changes[node] = Scaling(ScaleShift(1, shift), scaling.axis, layer.dtype)

    for target, role in changes.items():
        _rewrite(target, role)
    _mark_changed(values)
    if not shift.any():
        graph.remove_keeping_input(node)
    return [consumer]


def _reason(refusal: FoldError, offer_partial: bool) -> str:
    if not isinstance(refusal, ShiftError):
        return str(refusal)
    return refusal.reason + (". A partial fold moves the scale alone" if offer_partial else "")


def _is_bias(scaling: Scaling, layer: Layer) -> bool:
    on_channels = scaling.axis == layer.axis and scaling.map.shift.size == layer.outputs
    return not scaling.scales and (scaling.axis is None or on_channels)


def _rewrite(node: Node, role: Role) -> None:
    node.role, node.rewritten = role, True


def _mark_changed(values: Iterable[Value]) -> None:
    for value in values:
        value.changed = True


def _norms_in(node: Node) -> list[str]:
    """Name the norms in `node` for the report. A vector product counts only if there is none."""
    parts = node, *node.absorbed
    norms = [part.name for part in parts if part.listed_as == "norm"]
    return norms or [part.name for part in parts if part.listed_as][:1]
