"""Helpers that read and edit ONNX's protobuf messages."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx

from ...algebra import FoldError

Message = TypeVar("Message", bound=Any)
Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto

OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")


def check(model: onnx.ModelProto) -> None:
    """Refuse what cannot be read at all."""
    if dtype_of(onnx.TensorProto.BFLOAT16).name != "bfloat16":
        raise ImportError(f"onnx {onnx.__version__} misreads bfloat16: install onnx 1.19 or newer")
    if not model.HasField("graph") or not model.opset_import:
        raise FoldError("the model is corrupt: it has no graph, or names no opset")
    owners: list[Any] = [model, *model.functions]
    if not all(isinstance(domain, str) for owner in owners for domain in opsets(owner)):
        raise FoldError("the model is corrupt: it has names that are not text")
    if (opset := opsets(model).get("", OLDEST_OPSET)) < OLDEST_OPSET:
        raise FoldError(
            f"the model has opset {opset}, and numbn reads {OLDEST_OPSET} and newer: "
            "upgrade it with onnx.version_converter"
        )


def opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in reversed(owner.opset_import)}


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if entry.domain in _STANDARD_DOMAINS else entry.domain


def copy_of(message: Message) -> Message:
    """Copy a message. That also frees what was cleared from it, which protobuf never does."""
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def lists_initializers_as_inputs(model: onnx.ModelProto) -> bool:
    """Say whether every initializer is listed as an input yet constant, as before IR version 4."""
    return model.ir_version < 4


def op_of(node: onnx.NodeProto) -> str:
    """Name the operator, so that one from another domain cannot pass for a standard one."""
    return f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type


def name_of(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), "")


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    for entry in node.attribute:
        if entry.name == name:
            if entry.ref_attr_name:
                raise FoldError(f"the function's caller sets its {name}")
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


def nodes_within(body: Body) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of `body` and of its subgraphs."""
    for graph in (body, *subgraphs(body.node)):
        yield from graph.node


def training_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [g for info in model.training_info for g in (info.initialization, info.algorithm)]


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto | onnx.SparseTensorProto]:
    """Yield every tensor that the model stores."""
    entries = [entry for function in model.functions for entry in function.attribute_proto]
    pending: list[Body] = [model.graph, *training_graphs(model), *model.functions]
    for body in pending:
        yield from initializers(body)
        for node in body.node:
            entries += node.attribute
            pending += bodies(node)
    for entry in entries:
        if entry.HasField("t") or entry.HasField("sparse_tensor"):
            yield entry.t if entry.HasField("t") else entry.sparse_tensor
        elif entry.type in (entry.TENSORS, entry.SPARSE_TENSORS):
            yield from (*entry.tensors, *entry.sparse_tensors)


def dense_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in tensors(model) if isinstance(tensor, onnx.TensorProto)]


def parts(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> list[onnx.TensorProto]:
    return [tensor] if isinstance(tensor, onnx.TensorProto) else [tensor.values, tensor.indices]


def location(tensor: onnx.TensorProto) -> str | None:
    """Name the file that holds the tensor's data, if one does."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    return {entry.key: entry.value for entry in tensor.external_data}.get("location", "")


def point(tensor: onnx.TensorProto, **where: object) -> None:
    """Say `where` the tensor's data is. With no arguments, it is in the tensor itself."""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    for key, value in where.items():
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key=key, value=str(value))


def entry_name(entry: Any) -> str:
    """Name an input, output or initializer. A function lists its own as bare names."""
    if isinstance(entry, onnx.SparseTensorProto):
        return entry.values.name
    return entry if isinstance(entry, str | bytes) else entry.name  # type: ignore[return-value]


def initializers(body: Body) -> list[onnx.TensorProto | onnx.SparseTensorProto]:
    is_graph = isinstance(body, onnx.GraphProto)
    return [*body.initializer, *body.sparse_initializer] if is_graph else []


def names_defined(body: Body) -> Iterator[str]:
    yield from map(entry_name, (*body.input, *initializers(body)))
    yield from (name for node in body.node for name in node.output)


def captures(graphs: Iterable[onnx.GraphProto]) -> Iterator[str]:
    """Yield the names that `graphs` take from the graph around them."""
    for graph in graphs:
        local = {"", *names_defined(graph)}
        read = [name for node in graph.node for name in (*node.input, *captures(bodies(node)))]
        read += [value.name for value in graph.output]
        yield from (name for name in read if name not in local)


def drop(entries: Any, unwanted: Callable[[str], bool]) -> None:
    """Delete named entries of a repeated field, in one go and without copying the others."""
    if count := sum(unwanted(entry_name(entry)) for entry in entries):
        entries.sort(key=lambda entry: unwanted(entry_name(entry)))
        del entries[-count:]
