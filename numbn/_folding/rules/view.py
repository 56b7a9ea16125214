"""The neutral view: nodes and values that the rules can read and rewire, whatever the format."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from ..algebra import FoldError
from .report import Kept
from .roles import Layer, Role, output_shape
from .shapes import Shape, refined

FOLDED = "_folded"  # the suffix of a value whose contents a fold has changed


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor that flows between nodes."""

    name: str
    producer: "Node | None" = None
    consumers: "dict[Node, int]" = field(default_factory=dict)  # how often each reads it
    shape: Shape = None
    dtype: str | None = None  # an adapter states this if its operators can cast their inputs
    pinned: str = ""  # why it must keep its name and contents, as in "is a graph output"
    changed: bool = False  # a fold has changed its contents, so it must lose its name


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """An operator of the model. Its `role` says what it computes, if the rules can use that."""

    # What an adapter states.
    name: str
    op: str
    source: Any  # the format's own node, which is never changed
    reads: list[str]
    writes: list[str]
    after: list[str] = field(default_factory=list)  # values it waits for without reading them
    reads_shapes_only: bool = False  # no fold changes a shape, so such a node is no consumer
    closes_loop: bool = False  # its readers may come before it
    listed_as: Literal["norm", "vector product", None] = None  # in the report

    # What `Graph.classify` finds, and the rules change.
    role: Role | None = None
    obstacle: str = ""  # why a node of a known kind has no role
    inputs: list[Value] = field(default_factory=list)  # the data operands
    output: Value = field(init=False)
    parameters: list[str] = field(default_factory=list)  # the constants that the role replaces
    absorbed: list["Node"] = field(default_factory=list)  # followers that the role includes
    rewritten: bool = False  # the role no longer matches the source
    removed: bool = False

    def __str__(self) -> str:
        return f"{repr(self.op)[1:-1]} {self.name!r}"


# What reading a node raises if its inputs, attributes or data are not as its format says.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@contextmanager
def checking(node: Node) -> Iterator[None]:
    """Turn what a malformed `node` raises in the block into a refusal."""
    try:
        yield
    except FoldError:
        raise
    except MALFORMED as error:
        raise _malformed(node) from error


def _malformed(node: Node) -> FoldError:
    return FoldError(f"the graph is corrupt: {node} is malformed")


def check_same_type(inputs: Iterable[Value], output: Value) -> None:
    """Refuse a node that casts. A fold across it would change which type must hold which values."""
    for value in inputs:
        if value.dtype and output.dtype and value.dtype != output.dtype:
            raise FoldError(f"it changes the type of its input, {value.dtype}, to {output.dtype}")


class Reading(NamedTuple):
    """The role that an adapter finds for a node, with its data inputs and its constants."""

    role: Role
    inputs: list[str]
    parameters: Iterable[str] = ()


class Graph:
    """Nodes in the order in which they can run, and the values between them."""

    def __init__(self, nodes: list[Node], inputs: Iterable[str] = ()) -> None:
        self.values = {name: Value(name) for name in inputs}
        for node in nodes:
            for name in node.writes:
                if name in self.values:
                    raise FoldError(f"the graph is corrupt: it defines {name!r} twice")
                self.values[name] = Value(name, node)
        for node in nodes:
            for name in node.reads + node.after:
                if name not in self.values:
                    raise FoldError(f"the graph is corrupt: nothing defines {name!r} for {node}")
            for name in () if node.reads_shapes_only else node.reads:
                consumers = self.values[name].consumers
                consumers[node] = consumers.get(node, 0) + 1

        self.nodes = self._sorted(nodes)
        self.uses = Counter(name for node in nodes for name in node.reads)
        self.out_of_reach: list[Kept] = []  # the norms inside subgraphs and functions
        self.taken_names = {*self.values, *(node.name for node in nodes)}
        if not all(isinstance(name, str) for name in self.taken_names):  # protobuf gives bytes
            raise FoldError("the graph is corrupt: it has names that are not text")
        self._attempts: Counter[str] = Counter()
        self._renamed: dict[str, str] = {}

    def __iter__(self) -> Iterator[Node]:
        return (node for node in self.nodes if not node.removed)

    def shape(self, name: str) -> Shape:
        return self.values[name].shape

    def keep_output(self, name: str) -> None:
        if name not in self.values:
            raise FoldError(f"the graph has no value {name!r} to give as an output")
        self.values[name].pinned = "is a graph output"
        self.uses[name] += 1

    def classify(self, node: Node, read: Callable[[Node], Reading | None]) -> None:
        """Give `node` the role that `read` finds. A FoldError from it is the node's obstacle."""
        try:
            with np.errstate(all="ignore"):  # what is not finite is refused
                reading = read(node)
            if reading is None:
                return
            if any(self.uses[name] for name in node.writes[1:]):
                raise FoldError("more than its first output is used")
            inputs = [self.values[name] for name in reading.inputs]
            output = self.values[node.writes[0]]
            if not isinstance(reading.role, Layer):
                check_same_type(inputs, output)
            shape = output_shape(reading.role, [value.shape for value in inputs])
        except FoldError as refusal:
            node.obstacle = str(refusal)
        except MALFORMED as error:
            raise _malformed(node) from error
        else:
            node.role, node.parameters = reading.role, list(reading.parameters)
            node.inputs, node.output = inputs, output
            output.shape = refined(output.shape, shape)

    def absorb(self, node: Node, follower: Node, role: Role) -> None:
        """Give `node` a `role` that includes `follower`. If no fold changes it, both stay."""
        node.role, follower.role = role, None
        node.absorbed.append(follower)
        node.output = follower.output
        node.output.producer = node

    def remove_keeping_output(self, node: Node) -> None:
        """Remove `node`. The producer of its input now makes its output."""
        producer = node.inputs[0].producer
        assert producer is not None
        self.rename(producer.output.name, node.output.name)
        producer.output, node.output.producer = node.output, producer
        node.removed = True

    def remove_keeping_input(self, node: Node) -> None:
        """Remove `node`. The consumer of its output now reads its input."""
        (consumer,), (value,) = node.output.consumers, node.inputs
        self.rename(node.output.name, value.name)
        value.consumers[consumer] = value.consumers.pop(node)
        consumer.inputs = [value]
        node.removed = True

    def release(self, names: Iterable[str]) -> None:
        """Give up one use of each value, and remove the nodes that this leaves unused."""
        pending = list(names)
        while pending:
            name = pending.pop()
            self.uses[name] -= 1
            node = self.values[name].producer
            if node is not None and not any(self.uses[name] for name in node.writes):
                node.removed = True
                pending += node.reads

    def forget_weights(self) -> None:
        """Drop the roles. Nodes and values form cycles, which Python frees only much later."""
        for node in self.nodes:
            node.role = None

    def rename(self, old: str, new: str) -> None:
        self._renamed[old] = new

    def rename_changed_values(self) -> None:
        """Give each changed value a new name, so that no one fetches it for what it used to be."""
        for value in self.values.values():
            if value.changed and value.name not in self._renamed:
                self.rename(value.name, self.fresh_name(value.name + FOLDED))

    def final_name(self, name: str) -> str:
        """Return the name under which a value is written."""
        trail = []
        while name in self._renamed:
            trail.append(name)
            name = self._renamed[name]
        self._renamed.update(dict.fromkeys(trail, name))  # so that long trails are walked once
        return name

    def share_names(self, other: "Graph") -> None:
        """Make fresh names unique across this graph and the `other`, which it lies within."""
        other.taken_names |= self.taken_names
        self.taken_names, self._attempts = other.taken_names, other._attempts

    def fresh_name(self, wish: str) -> str:
        name = wish
        while name in self.taken_names:
            self._attempts[wish] += 1
            name = f"{wish}_{self._attempts[wish]}"
        self.taken_names.add(name)
        return name

    def _sorted(self, nodes: list[Node]) -> list[Node]:
        """Put each node after those it depends on. A valid order stays as it is."""
        done: dict[Node, None] = {}
        waiting: set[Node] = set()
        stack = nodes[::-1]
        while stack:
            node = stack[-1]
            if node in done or node in waiting:
                waiting.discard(stack.pop())
                done[node] = None
                continue
            waiting.add(node)
            for name in node.reads + node.after:
                producer = self.values[name].producer
                if producer is None or producer in done or producer.closes_loop:
                    continue
                if producer in waiting:
                    raise FoldError(f"the graph has a cycle through {producer}")
                stack.append(producer)
        return list(done)
