"""The rules of folding, and their guards.

A rule takes a scaling node. It either changes the graph, or raises a FoldError with the reason and
changes nothing. Each walks only over values with one consumer and stops at the first layer or
scaling, so the walks of a sweep do not overlap, and a sweep takes time linear in the graph.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..algebra import FoldError, ScaleShift, ShiftError, rounded
from .channels import Channels
from .report import Folded, Kept, Report
from .roles import (
    CappedRelu,
    Clamp,
    Concat,
    Identity,
    Layer,
    Rearrange,
    Reshape,
    Role,
    Scaling,
    along,
)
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
                producer = _sole_producer(node.inputs[0])
                match producer.role:
                    case Scaling() as first:
                        merged = first.then(scaling)
                        graph.absorb(producer, node, merged)
                        producer.rewritten = merged.size < 1 + len(producer.absorbed)
                    case Layer(separate_bias=True, bias=None) as layer if _is_bias(scaling, layer):
                        bias = np.broadcast_to(scaling.map.shift, layer.outputs)
                        graph.absorb(producer, node, replace(layer, bias=bias))


def into_producers(graph: Graph, node: Node, scaling: Scaling) -> list[Node]:
    """Fold into the layers or scalings that make the input, past concats and transparent nodes."""
    changes: dict[Node, Role] = {}
    pending = [(node.inputs[0], Channels.of(scaling))]
    while pending:
        value, channels = pending.pop()
        producer = _sole_producer(value)
        match role := producer.role:
            case Layer():
                channels = channels.on_layer(role.axis, role.outputs, value.shape)
                changes[producer] = role.before(channels.pick(scaling).map)
            case Scaling() if role.scales or not scaling.scales:  # else it would only gain a node
                changes[producer] = role.then(channels.placed(value.shape).pick(scaling))
            case Concat(axis):
                parts = channels.split(axis, value.shape, [part.shape for part in producer.inputs])
                pending += reversed(list(zip(producer.inputs, parts, strict=True)))
            case Identity():
                pending.append((producer.inputs[0], channels))
            case Reshape():
                pending.append((producer.inputs[0], channels.reshaped(value.shape)))
            case Rearrange(axes):
                back = {target: source for source, target in axes.items()}
                pending.append((producer.inputs[0], channels.rearranged(back, value.shape)))
            case _:
                raise _in_the_way(producer)

    for target, new_role in changes.items():
        _rewrite(target, new_role)
        if isinstance(new_role, Scaling) and _norms_in(node):
            target.listed_as = target.listed_as or "vector product"
    graph.remove_keeping_output(node)
    return list(changes)


def into_consumer(graph: Graph, node: Node, scaling: Scaling) -> list[Node]:
    """Fold into the layer that reads the output, through transparent nodes, where that is exact."""
    consumer, layer, channels, clamps = _next_layer(node, scaling)
    if clamps:
        clamp = next(iter(clamps))
        raise FoldError(f"{clamp} is in the way. A partial fold can move a positive scale past it")
    _rewrite(consumer, layer.after(channels.pick(scaling).map))
    graph.remove_keeping_input(node)
    return [consumer]


def scale_into_consumer(graph: Graph, node: Node, scaling: Scaling) -> list[Node]:
    """Move the scale alone into the layer that reads the output, through padding and clamps."""
    if not scaling.scales:
        raise FoldError("it has no scale to move")
    consumer, layer, channels, clamps = _next_layer(node, scaling)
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
    if not shift.any():
        graph.remove_keeping_input(node)
    return [consumer]


def _next_layer(node: Node, scaling: Scaling) -> tuple[Node, Layer, Channels, dict[Node, Channels]]:
    """Walk down to a layer. Return it, the channels at its input, and those at each clamp."""
    value, channels = node.output, Channels.of(scaling)
    clamps: dict[Node, Channels] = {}
    while True:
        consumer = _sole_consumer(value)
        if value not in consumer.inputs:  # it is a setting, such as a dropout's ratio
            raise _in_the_way(consumer)
        match role := consumer.role:
            case Layer():
                channels = channels.on_layer(role.input_axis, role.inputs, value.shape)
                return consumer, role, channels, clamps
            case Clamp():
                clamps[consumer] = channels
            case Identity():
                pass
            case Reshape():
                channels = channels.reshaped(value.shape)
            case Rearrange(axes):
                channels = channels.rearranged(axes, value.shape)
            case _:
                raise _in_the_way(consumer)
        value = consumer.output


def _sole_consumer(value: Value) -> Node:
    """The guard on every value whose contents a fold changes: nothing else may see it."""
    if value.pinned:
        raise FoldError(f"{value.name!r} {value.pinned}")
    if len(value.consumers) != 1 or sum(value.consumers.values()) != 1:
        often = "more than once" if value.consumers else "nowhere"
        raise FoldError(f"{value.name!r} is used {often}")
    return next(iter(value.consumers))


def _sole_producer(value: Value) -> Node:
    if value.producer is None:
        raise FoldError(f"{value.name!r} is a graph input")
    if value.producer.role is not None:  # otherwise the producer itself is the better reason
        _sole_consumer(value)
    return value.producer


def _reason(refusal: FoldError, offer_partial: bool) -> str:
    if not isinstance(refusal, ShiftError):
        return str(refusal)
    return refusal.reason + (". A partial fold moves the scale alone" if offer_partial else "")


def _in_the_way(node: Node) -> FoldError:
    if node.obstacle:
        return FoldError(f"{node} cannot take it, as {node.obstacle}")
    return FoldError(f"{node} is no layer that can take it")


def _is_bias(scaling: Scaling, layer: Layer) -> bool:
    on_channels = scaling.axis == layer.axis and scaling.map.shift.size == layer.outputs
    return not scaling.scales and (scaling.axis is None or on_channels)


def _rewrite(node: Node, role: Role) -> None:
    node.role, node.rewritten = role, True


def _norms_in(node: Node) -> list[str]:
    """Name the norms that `node` stands for. A product next to a real norm is part of that."""
    parts = node, *node.absorbed
    norms = [part.name for part in parts if part.listed_as == "norm"]
    return norms or [part.name for part in parts if part.listed_as][:1]
