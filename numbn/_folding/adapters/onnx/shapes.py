"""Shapes and element types, from ONNX's own inference."""

from contextlib import suppress

import onnx
from google.protobuf.message import EncodeError

from ...rules import Graph, count
from .protos import attribute, lists_initializers_as_inputs

_SMALL = 64  # elements. Inference reads the contents only of tensors that hold shapes or axes.
_FAILURES = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    EncodeError,
    ValueError,
)


def infer(model: onnx.ModelProto, graph: Graph) -> dict[str, int]:
    """Set the shapes of the graph's values, and return their element types."""
    outline = _outline(model, graph)
    with suppress(*_FAILURES):  # without shapes fewer norms fold, and none wrongly
        outline = onnx.shape_inference.infer_shapes(outline, data_prop=True)

    types = {tensor.name: tensor.data_type for tensor in outline.graph.initializer}
    for info in (*outline.graph.input, *outline.graph.value_info):
        tensor = info.type.tensor_type
        if tensor.elem_type:
            types[info.name] = tensor.elem_type
        if tensor.HasField("shape") and info.name in graph.values:
            sizes = (dim.dim_value for dim in tensor.shape.dim)
            graph.values[info.name].shape = tuple(size if size > 0 else None for size in sizes)
    return types


def _outline(model: onnx.ModelProto, graph: Graph) -> onnx.ModelProto:
    """Copy the model without its weights, since inference serializes what it is given.

    Recorded shapes go stale when users edit a model's inputs. So they are left out, except where
    nothing else is known: after an operator from outside the standard.
    """
    outline = onnx.ModelProto(
        ir_version=4 if lists_initializers_as_inputs(model) else model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
    )
    declared = {info.name: info for info in (*model.graph.value_info, *model.graph.output)}
    constant = {node.name for node in graph if node.op == "initializer"}
    outline.graph.input.extend(info for info in model.graph.input if info.name not in constant)

    for node in graph:
        tensor = attribute(node.source, "value") if node.op == "Constant" else node.source
        is_stored = node.op in ("initializer", "Constant") and isinstance(tensor, onnx.TensorProto)
        if is_stored and (count(tensor.dims) > _SMALL or tensor.external_data):
            outline.graph.input.extend(
                onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
                for name in node.writes
            )
        elif node.op == "initializer":
            outline.graph.initializer.append(tensor)
        elif isinstance(node.source, onnx.NodeProto):
            outline.graph.node.append(node.source)
            if node.op != node.source.op_type:
                outline.graph.value_info.extend(declared[n] for n in node.writes if n in declared)
    return outline
