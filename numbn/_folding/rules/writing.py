"""Writing the neutral view back to a format."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ..algebra import Array
from .roles import CappedRelu, Layer, Norm, Scaling
from .view import Graph, Node


class Writer(ABC):
    """Builds a new `model`, node by node. All removals from `graph` must be done by then.

    Values go by name: `x` is an input, and `y` an output.
    """

    def __init__(self, graph: Graph, model: Any) -> None:
        self.graph = graph

    @abstractmethod
    def copy(self, node: Node) -> None:
        """Write `node` as it was, under the final names of its values."""

    @abstractmethod
    def layer(self, node: Node, layer: Layer, x: str, y: str) -> None:
        """Write the layer `node` with new parameters."""

    @abstractmethod
    def norm(self, norm: Norm, x: str, y: str) -> None:
        """Write `norm.source` with new parameters."""

    @abstractmethod
    def constant(self, array: Array, wish: str) -> str:
        """Write a constant under a name like `wish`, and return that name."""

    @abstractmethod
    def apply(self, op: str, inputs: list[str], y: str, dtype: np.dtype[Any]) -> None:
        """Write an "add", "mul", "min" or "relu". Training also needs "sub", "div" and "sqrt"."""

    @abstractmethod
    def finish(self) -> Any:
        """Return the model."""

    def begin(self, node: Node) -> None:  # noqa: B027
        """Note that the next nodes replace `node`, and should run on its device."""


def write_folded(graph: Graph, model: Any, writer_type: type[Writer]) -> Any:
    """Return a copy of `model` that is what `graph` now describes."""
    replaced = [node for node in graph.nodes if node.rewritten or node.removed]
    for node in replaced:
        graph.release(node.parameters)
        for follower in node.absorbed:
            follower.removed = True
            graph.release(follower.parameters)
            graph.rename(follower.inputs[0].name, node.output.name)  # for who reads its shape
    graph.rename_changed_values()

    writer = writer_type(graph, model)
    for node in graph:
        if node.rewritten:
            _write_role(graph, node, writer)
        else:
            writer.copy(node)
    return writer.finish()


def _write_role(graph: Graph, node: Node, writer: Writer) -> None:
    x, y = graph.final_name(node.inputs[0].name), graph.final_name(node.output.name)
    writer.begin(node)
    match role := node.role:
        case Layer():
            writer.layer(node, role, x, y)
        case Scaling(norm=Norm()):
            writer.norm(role.as_norm(), x, y)
        case Scaling():
            steps = role.as_arithmetic()
            outputs = [*(graph.fresh_name(f"{y}/{op}") for op, _ in steps[:-1]), y]
            for (op, array), output in zip(steps, outputs, strict=True):
                constant = writer.constant(array, f"{y}/{'scale' if op == 'mul' else 'shift'}")
                writer.apply(op, [x, constant], output, array.dtype)
                x = output
        case CappedRelu(cap):
            rectified = graph.fresh_name(f"{y}/relu")
            writer.apply("relu", [x], rectified, cap.dtype)
            writer.apply("min", [rectified, writer.constant(cap, f"{y}/cap")], y, cap.dtype)
