"""Finding the inference norms of an ONNX model, and putting them on minibatch statistics."""

from typing import Any

import onnx

from ...algebra import FoldError
from ...rules import Estimate, Kept, Node, StoredNorm, checking, write_training
from . import protos, shapes
from .model import Model
from .read import eps_of, is_training
from .scope import Scope
from .write import Writer


def to_training(source: onnx.ModelProto | Model, eps: float | None) -> tuple[Any, list[Estimate]]:
    scope, norms = stored_norms(source)
    model, estimates = write_training(scope.graph, norms, scope, Writer, eps)
    return model.like(source), estimates


def stored_norms(source: onnx.ModelProto | Model) -> tuple[Scope, list[StoredNorm]]:
    """Return the main graph of a copy of `source`, and its norms."""
    model = Model.of(source)
    scope = Scope(model, model.proto.graph)
    shapes.infer(scope, {})
    places = [(graph, "a subgraph") for graph in protos.subgraphs(scope.body.node)]
    places += [(f, "a function, which onnx.inliner can inline") for f in model.proto.functions]
    scope.graph.out_of_reach += [
        Kept(protos.name_of(node), f"it is inside {place}")
        for body, place in places
        for node in protos.nodes_within(body)
        if protos.op_of(node) == "BatchNormalization"
    ]
    norms = []
    for node in scope.graph:
        with checking(node):
            if node.op == "BatchNormalization" and not is_training(node):
                norms.append(_stored_norm(node, scope))
    return scope, norms


def _stored_norm(node: Node, scope: Scope) -> StoredNorm:
    x, gamma, beta, mean, var = node.reads
    types = scope.types
    if len(node.writes) != 1:
        raise FoldError(f"{node} cannot be converted, as it has no output")
    if not (parameter_type := types.get(gamma) or types.get(x)):
        raise FoldError(f"{node} cannot be converted, as the types of its inputs are unknown")
    return StoredNorm(
        node=node,
        x=x,
        gamma=gamma,
        beta=beta,
        mean=mean,
        var=var,
        eps=float(eps_of(node)),
        dtype=protos.dtype_of(types.get(x, parameter_type)),
        parameter_dtype=protos.dtype_of(parameter_type),
        statistics_dtype=protos.dtype_of(types.get(mean, parameter_type)),
        view=_view(node, scope),
        rank=3,
        axis=1,
    )


def _view(node: Node, scope: Scope) -> list[int]:
    """Return the reshape to (batch, one place for each statistic, the rest)."""
    x, statistic = scope.graph.shape(node.reads[0]), scope.graph.shape(node.reads[3])
    if statistic == (1,) or len(x or ()) == 1:  # a vector is a batch of one channel
        return [-1, 1, 1]
    if not protos.attribute(node.source, "spatial", 1) and len(statistic or ()) != 1:
        return [0, -1, 1]
    return [0, 0, -1]
