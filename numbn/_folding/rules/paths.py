"""Walks from a scaling to the nodes that it can fold into, and the checks along them.

A walk changes nothing. It crosses only values with one consumer and ends at the first layer or
scaling, so the walks of a sweep do not overlap, and a sweep takes time linear in the graph.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..algebra import Array, FoldError, about
from .channels import Channels
from .roles import Clamp, Concat, Identity, Layer, Rearrange, Resample, Reshape, Scaling, Sum, along
from .view import Node, Value, check_same_type


@dataclass(eq=False)
class _Hop:
    """A value on the way back from a scaling. The hops form a tree."""

    value: Value
    channels: Channels
    node: Node = field(init=False)  # which makes the value
    parts: list["_Hop"] = field(init=False)  # that node's inputs
    cost: float = 0  # how many biases it adds to send the shift this way, or inf if it cannot pass
    share: float = 0  # of the shift, which this value takes


class Ascent(NamedTuple):
    """The ways from a scaling back to layers and other scalings."""

    parts: dict[Node, Scaling]  # what each of those must compute besides, for the scaling to go
    values: list[Value]  # on the way


def producers(node: Node, scaling: Scaling) -> Ascent:
    """Walk back from `node`, and send its shift along the paths where it adds the fewest biases."""
    root = _Hop(node.inputs[0], Channels.of(scaling), share=1)
    hops, pending = [], [root]
    while pending:
        hops.append(hop := pending.pop())
        hop.node = sole_producer(hop.value)
        hop.parts = _parts(hop, scaling)
        pending += reversed(hop.parts)
    for hop in reversed(hops):
        hop.cost = _cost_of_shift(hop, scaling)
    for hop in hops:
        _hand_on_shift(hop, scaling)
    parts = {s.node: s.channels.pick(scaling, s.share) for s in hops if not s.parts}
    return Ascent(parts, [hop.value for hop in hops])


def input_statistics(node: Node, scaling: Scaling) -> Iterator[tuple[str, Array, Array]]:
    """Yield the graph inputs that reach a norm with no layer between, and what it has seen of them.

    That is a mean and a standard deviation, in shapes that broadcast over the input.
    """
    pending = [_Hop(node.inputs[0], Channels.of(scaling))] if scaling.map._has_statistics else []
    visited = set()
    while pending:
        if (hop := pending.pop()).value in visited:
            continue
        visited.add(hop.value)
        with suppress(FoldError):  # something else is in the way
            if hop.value.producer is None:
                seen = hop.channels.placed(hop.value.shape).pick(scaling)
                mean, deviation = seen.map._mean, seen.map._deviation
                yield hop.value.name, along(mean, seen.axis), along(deviation, seen.axis)
            elif not isinstance(hop.value.producer.role, Sum):
                hop.node = hop.value.producer
                pending += _parts(hop, scaling)


def _parts(hop: _Hop, scaling: Scaling) -> list[_Hop]:
    """Return a hop for each input of a hop's node, or none if that node can take the scaling."""
    node, channels, shape = hop.node, hop.channels, hop.value.shape
    shapes = [value.shape for value in node.inputs]
    match role := node.role:
        case Layer():
            hop.channels = channels.on_layer(role.axis, role.outputs, shape)
            return []
        case Scaling() if role.scales or not scaling.scales:  # else it would only gain a node
            hop.channels = channels.placed(shape)
            return []
        case Concat(axis):
            before = channels.split(axis, shape, shapes)
        case Sum():
            before = channels.in_terms(shape, shapes)
        case Identity():
            before = [channels]
        case Reshape():
            before = [channels.reshaped(shape)]
        case Rearrange(axes):
            back = {target: source for source, target in axes.items()}
            before = [channels.rearranged(back, shape)]
        case Resample():
            _check_order_is_kept(node, channels, scaling)
            before = [channels.before(role, shape)]
        case _:
            raise _in_the_way(node)
    return [_Hop(*pair) for pair in zip(node.inputs, before, strict=True)]


def _cost_of_shift(hop: _Hop, scaling: Scaling) -> float:
    match role := hop.node.role:
        case Layer():
            return role.bias is None
        case Scaling():
            return role.norm is None and not role.shifts
        case Sum():
            return min(part.cost for part in hop.parts)
    if _stops_shift(hop.node, hop.channels, scaling):
        return math.inf
    return sum(part.cost for part in hop.parts)


def _hand_on_shift(hop: _Hop, scaling: Scaling) -> None:
    if hop.share and _stops_shift(hop.node, hop.channels, scaling):
        raise FoldError(zeros_in(hop.node))
    if isinstance(role := hop.node.role, Sum):
        cheapest = int(np.argmin([part.cost for part in hop.parts]))
        hop.parts[cheapest].share = hop.share / role.weights[cheapest]
    else:
        for part in hop.parts:
            part.share = hop.share


class Descent(NamedTuple):
    """The way from a scaling down to a layer."""

    node: Node
    layer: Layer
    channels: Channels  # at the layer's input
    clamps: dict[Node, Channels]  # which only a positive scale can pass
    paddings: list[Node]  # which only a scale can pass
    values: list[Value]  # on the way


def consumer(node: Node, scaling: Scaling) -> Descent:
    """Walk forward from `node` to the layer that reads its output."""
    value, channels = node.output, Channels.of(scaling)
    clamps: dict[Node, Channels] = {}
    paddings: list[Node] = []
    values = []
    while True:
        values.append(value)
        node = _sole_consumer(value)
        if value not in node.inputs:  # it is a setting, such as a dropout's ratio
            raise _in_the_way(node)
        match role := node.role:
            case Layer():
                with about(f"{node} cannot take it"):
                    check_same_type([value], node.output)
                channels = channels.on_layer(role.input_axis, role.inputs, value.shape)
                return Descent(node, role, channels, clamps, paddings, values)
            case Clamp():
                clamps[node] = channels
            case Identity():
                pass
            case Reshape():
                channels = channels.reshaped(value.shape)
            case Rearrange(axes):
                channels = channels.rearranged(axes, value.shape)
            case Resample():
                _check_order_is_kept(node, channels, scaling)
                channels = channels.after(role, value.shape)
                if _stops_shift(node, channels, scaling):
                    paddings.append(node)
            case _:
                raise _in_the_way(node)
        value = node.output


def _check_order_is_kept(node: Node, channels: Channels, scaling: Scaling) -> None:
    if isinstance(node.role, Resample) and node.role.maximum:
        scale = channels.pick(scaling).map.scale
        if count := np.count_nonzero(scale <= 0):
            raise FoldError(
                f"the scale is negative or zero in {count} of {scale.size} channels, so it cannot "
                f"move through {node}"
            )


def _stops_shift(node: Node, channels: Channels, scaling: Scaling) -> bool:
    return isinstance(node.role, Resample) and node.role.zeros and channels.pick(scaling).shifts


def _sole_consumer(value: Value) -> Node:
    """Return the one reader of a value that a fold would change. Refuse if another could see it."""
    if value.pinned:
        raise FoldError(f"{value.name!r} {value.pinned}")
    if len(value.consumers) != 1 or sum(value.consumers.values()) != 1:
        often = "more than once" if value.consumers else "nowhere"
        raise FoldError(f"{value.name!r} is used {often}")
    return next(iter(value.consumers))


def sole_producer(value: Value) -> Node:
    if value.producer is None:
        raise FoldError(f"{value.name!r} is a graph input")
    if value.producer.role is not None:  # otherwise the producer itself is the better reason
        _sole_consumer(value)
    return value.producer


def zeros_in(node: Node) -> str:
    return f"the shift cannot move through {node}, which pads with zeros or takes no plain average"


def _in_the_way(node: Node) -> FoldError:
    if node.obstacle:
        return FoldError(f"{node} cannot take it, as {node.obstacle}")
    return FoldError(f"{node} is no layer that can take it")
