"""Small questions about ONNX messages."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx

from ...algebra import FoldError

OLDEST_OPSET = 9
_STANDARD_DOMAINS = ("", "ai.onnx")


def opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    if not model.HasField("graph") or not model.opset_import:
        raise FoldError("the model is corrupt: it has no graph, or names no opset")
    if versions and versions[0] < OLDEST_OPSET:
        raise FoldError(
            f"the model has opset {versions[0]}, and numbn reads {OLDEST_OPSET} and newer: "
            "upgrade it with onnx.version_converter"
        )
    return versions[0] if versions else OLDEST_OPSET


def lists_initializers_as_inputs(model: onnx.ModelProto) -> bool:
    """Before IR version 4 every initializer had to be an input, and that made it no variable."""
    return model.ir_version < 4


def op_of(node: onnx.NodeProto) -> str:
    """Name the operator, so that one from another domain cannot pass for a standard one."""
    return node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    for entry in node.attribute:
        if entry.name == name:
            return onnx.helper.get_attribute_value(entry)
    return default


def optional_input(node: onnx.NodeProto, index: int) -> str | None:
    return node.input[index] if index < len(node.input) and node.input[index] else None


def dtype_of(element_type: int) -> np.dtype[Any]:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise FoldError(f"a value is no tensor of a known type (its type is {element_type})")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for entry in node.attribute:
        yield from [entry.g] if entry.HasField("g") else entry.graphs


def subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    """Yield the graphs inside `nodes`, at any depth. Protobuf bounds that depth."""
    for node in nodes:
        for graph in bodies(node):
            yield graph
            yield from subgraphs(graph.node)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every dense tensor that the model stores."""
    inner = [graph for f in (model.graph, *model.functions) for graph in subgraphs(f.node)]
    for graph in (model.graph, *inner):
        yield from graph.initializer
    for body in (model.graph, *inner, *model.functions):
        for node in body.node:
            for entry in node.attribute:
                yield from [entry.t] if entry.HasField("t") else entry.tensors


def names_defined(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output)


def captures(graphs: Iterable[onnx.GraphProto]) -> Iterator[str]:
    """Yield the names that `graphs` take from the graph around them."""
    for graph in graphs:
        local = {"", *names_defined(graph)}
        read = [name for node in graph.node for name in (*node.input, *captures(bodies(node)))]
        read += [value.name for value in graph.output]
        yield from (name for name in read if name not in local)


def drop(entries: Any, unwanted: Callable[[str], bool]) -> None:
    """Delete named entries of a repeated field, in one go and without copying the others."""
    if count := sum(unwanted(entry.name) for entry in entries):
        entries.sort(key=lambda entry: unwanted(entry.name))
        del entries[-count:]
