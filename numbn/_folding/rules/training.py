"""Rewriting a graph so that each norm uses its batch's statistics, and not its stored ones."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..algebra import FoldError
from .view import Graph, Node
from .writing import Writer

_WIDE = np.dtype(np.float64)


@dataclass(frozen=True, kw_only=True)
class StoredNorm:
    """An inference norm, by the names of its values. `node` makes its output."""

    node: Node
    x: str
    gamma: str | None
    beta: str | None
    mean: str
    var: str
    eps: float
    dtype: np.dtype[Any]  # of x
    parameter_dtype: np.dtype[Any]
    view: list[int] | None  # the format's reshape that gives x a known rank, if it needs one
    rank: int  # after that
    axis: int  # of the channels
    statistics_dtype: np.dtype[Any] | None = None  # if not that of gamma and beta


@dataclass(frozen=True)
class Estimate:
    """The graph outputs that hold a minibatch's statistics for `norm`."""

    norm: StoredNorm
    mean: str
    var: str


class TrainingWriter(Writer):
    """A writer with the further operations that a training graph needs."""

    @abstractmethod
    def cast(self, x: str, y: str, source: np.dtype[Any], target: np.dtype[Any]) -> None: ...

    @abstractmethod
    def reshape(self, x: str, shape: list[int] | str, y: str) -> None:
        """Reshape float64 `x` to `shape`, or to the shape of the float64 value of that name."""

    @abstractmethod
    def mean(self, x: str, axes: list[int], y: str) -> None:
        """Average float64 `x` over `axes`, which stay with length 1."""

    @abstractmethod
    def expose(self, name: str, dtype: np.dtype[Any]) -> None:
        """Make a vector an output of the graph."""


def check_all_in_reach(graph: Graph) -> None:
    """Refuse a graph with a norm inside a subgraph or a function, which would be left as it is."""
    if graph.out_of_reach:
        kept = graph.out_of_reach[0]
        raise FoldError(f"the norm {kept.norm!r} cannot be converted, as {kept.reason}")


def write_training(
    graph: Graph,
    norms: list[StoredNorm],
    model: Any,
    writer_type: type[TrainingWriter],
    eps: float | None,
) -> tuple[Any, list[Estimate]]:
    """Return the model in which `norms` use minibatch statistics, and where it gives those out."""
    if eps is not None and not 0 <= eps < math.inf:
        raise FoldError(f"eps must be finite and not negative, got {eps}")
    check_all_in_reach(graph)
    for norm in norms:
        if any(graph.uses[name] for name in norm.node.writes[1:]):
            raise FoldError(f"{norm.node} cannot be converted: more than its first output is used")
        # The stored statistics stay, for the user to update.
        graph.uses.update(filter(None, [norm.x, norm.gamma, norm.beta, norm.mean, norm.var]))
        graph.release(norm.node.reads)

    writer = writer_type(graph, model)
    by_node = {norm.node: norm for norm in norms}
    estimates = []
    for node in graph:
        if node in by_node:
            writer.begin(node)
            estimates.append(_normalize(by_node[node], writer, eps))
        else:
            writer.copy(node)
    return writer.finish(), estimates


def _normalize(norm: StoredNorm, writer: TrainingWriter, eps: float | None) -> Estimate:
    """Write batch normalization out in plain arithmetic, which every framework can differentiate.

    It runs in float64, since float32 sums lose the variance of data whose mean is large.
    """
    output = norm.node.writes[0]
    axes = [axis for axis in range(norm.rank) if axis != norm.axis]
    per_channel = [-1 if axis == norm.axis else 1 for axis in range(norm.rank)]
    exposed = np.promote_types(norm.dtype, np.float32)

    def name(step: str) -> str:
        return writer.graph.fresh_name(f"{output}/{step}")

    def apply(op: str, *inputs: str) -> str:
        writer.apply(op, list(inputs), y := name(op), _WIDE)
        return y

    def widen(x: str, dtype: np.dtype[Any]) -> str:
        writer.cast(x, y := name("cast"), dtype, _WIDE)
        return y

    def reshape(x: str, shape: list[int] | str) -> str:
        writer.reshape(x, shape, y := name("reshape"))
        return y

    def average(x: str) -> str:
        writer.mean(x, axes, y := name("average"))
        return y

    def expose(x: str, step: str) -> str:
        writer.cast(reshape(x, [-1]), y := name(step), _WIDE, exposed)
        writer.expose(y, exposed)
        return y

    whole = widen(norm.x, norm.dtype)
    x = reshape(whole, norm.view) if norm.view else whole
    mean = average(x)
    centred = apply("sub", x, mean)
    var = average(apply("mul", centred, centred))
    epsilon = writer.constant(np.array(norm.eps if eps is None else eps, _WIDE), f"{output}/eps")
    y = apply("div", centred, apply("sqrt", apply("add", var, epsilon)))
    for op, parameter in (("mul", norm.gamma), ("add", norm.beta)):
        if parameter is not None:
            y = apply(op, y, reshape(widen(parameter, norm.parameter_dtype), per_channel))
    writer.cast(reshape(y, whole) if norm.view else y, output, _WIDE, norm.dtype)
    return Estimate(norm, expose(mean, "batch_mean"), expose(var, "batch_var"))
