"""Finding the inference norms of an ONNX model."""

import onnx

from ...algebra import FoldError
from ...rules import Graph, Node, StoredNorm, checking
from . import protos, shapes
from .read import connect, eps_of, is_training


def stored_norms(model: onnx.ModelProto) -> tuple[Graph, list[StoredNorm]]:
    graph = connect(model)
    types = shapes.infer(model, graph)
    norms = []
    for node in graph:
        with checking(node):
            if node.op == "BatchNormalization" and not is_training(node):
                norms.append(_stored_norm(node, types))
    return graph, norms


def _stored_norm(node: Node, types: dict[str, int]) -> StoredNorm:
    x, gamma, beta, mean, var = node.reads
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
        view=[0, 0, -1],  # (batch, channels, the rest)
        rank=3,
        axis=1,
    )
