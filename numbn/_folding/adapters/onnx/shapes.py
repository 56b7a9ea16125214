"""Shapes and element types, from ONNX's own inference."""

from collections.abc import Mapping
from contextlib import suppress

import onnx
from google.protobuf.message import EncodeError
from onnx import helper, numpy_helper

from ...algebra import Array
from ...rules import Node, count
from . import protos
from .model import LARGE
from .scope import CAPTURE, INITIALIZER, Scope, bodies

_FAILURES = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    EncodeError,
    ValueError,
)


def infer(scope: Scope, settings: Mapping[str, Array]) -> None:
    """Find the shapes and the types of the scope's values, and which shapes to doubt.

    `settings` has the contents of values that tell a node its axes, sizes or scales.
    """
    skeleton = _skeleton(scope, settings)
    with suppress(*_FAILURES):  # without shapes fewer norms fold, and none wrongly
        skeleton = onnx.shape_inference.infer_shapes(skeleton, data_prop=True)

    stored = map(_described, skeleton.graph.initializer)
    for info in (*stored, *skeleton.graph.input, *skeleton.graph.value_info):
        tensor = info.type.tensor_type
        if tensor.elem_type:
            scope.types[info.name] = tensor.elem_type
        if tensor.HasField("shape") and info.name in scope.graph.values:
            sizes = (dim.dim_value for dim in tensor.shape.dim)
            scope.graph.values[info.name].shape = tuple(n if n > 0 else None for n in sizes)

    # Runtimes check the shapes of the main graph's inputs alone.
    scope.unsure = set() if scope.is_main else set(map(protos.entry_name, scope.body.input))
    for node in scope.graph:
        if not scope.unsure.isdisjoint(node.reads) or _is_guess(node, scope, settings):
            scope.unsure.update(node.writes)


def _is_guess(node: Node, scope: Scope, settings: Mapping[str, Array]) -> bool:
    """Whether the node's shapes are recorded ones, or hang on a rounding that runtimes dispute."""
    if not isinstance(source := node.source, onnx.NodeProto):
        return node.op == CAPTURE and scope.outer is not None and node.name in scope.outer.unsure
    if protos.domain_of(source) or bodies(node):
        return True
    given = {entry.name: entry for entry in source.attribute}
    if node.op in ("Resize", "Upsample"):
        if protos.optional_input(source, 3):  # sizes
            policy = given.get("keep_aspect_ratio_policy")
            return policy is not None and policy.s != b"stretch"
        scales = settings.get(node.reads[-1]) if node.reads else None
        return scales is None or any(scale * 16 % 1 for scale in scales.ravel().tolist())
    if "ceil_mode" in given and given["ceil_mode"].i:  # can the last window miss the input?
        stride, pad, kernel = (
            [*given[name].ints] if name in given else []
            for name in ("strides", "pads", "kernel_shape")
        )
        return max(stride, default=1) + max(pad, default=0) > min(kernel, default=0)
    return False


def _skeleton(scope: Scope, settings: Mapping[str, Array]) -> onnx.ModelProto:
    """Return the scope as a model of its own, in which large tensors are inputs.

    Recorded shapes go stale when users edit a model's inputs. So they are left out, except where
    nothing else is known: after an operator from outside the standard.
    """
    proto, body = scope.model.proto, scope.body
    skeleton = onnx.ModelProto(
        ir_version=max(proto.ir_version, 4),
        opset_import=[helper.make_opsetid(*entry) for entry in scope.opsets.items()],
        functions=proto.functions if scope.is_main else (),
    )
    graph, declared = skeleton.graph, {info.name: info for info in body.value_info}
    if isinstance(body, onnx.GraphProto):
        declared |= {info.name: info for info in body.output}
        constant = {node.name for node in scope.graph if node.op == INITIALIZER}
        graph.input.extend(info for info in body.input if info.name not in constant)

    for node in scope.graph:
        tensor = node.source if node.op == INITIALIZER else _value(node)
        if node.writes and node.writes[0] in settings:
            tensor = numpy_helper.from_array(settings[node.writes[0]])
        if tensor is not None and node.writes:
            if _is_readable(tensor):
                graph.initializer.append(tensor)
                graph.initializer[-1].name = node.writes[0]
            else:
                graph.input.append(_described(tensor, node.writes[0]))
        elif node.op == CAPTURE and scope.outer:
            known = scope.outer.types.get(node.name, 0), scope.outer.graph.shape(node.name)
            graph.input.append(helper.make_tensor_value_info(node.name, *known))
        elif isinstance(node.source, onnx.NodeProto):
            graph.node.append(node.source)
            if protos.domain_of(node.source):
                graph.value_info.extend(declared[n] for n in node.writes if n in declared)
    return skeleton


def _value(node: Node) -> onnx.TensorProto | None:
    entries = node.source.attribute if node.op == "Constant" else ()
    return next((entry.t for entry in entries if entry.HasField("t")), None)


def _is_readable(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> bool:
    """Say whether shape inference may need a tensor's contents, as of shapes and axes."""
    is_dense = isinstance(tensor, onnx.TensorProto)
    return is_dense and count(tensor.dims) < LARGE and protos.location(tensor) is None


def _described(
    tensor: onnx.TensorProto | onnx.SparseTensorProto, name: str = ""
) -> onnx.ValueInfoProto:
    values = protos.parts(tensor)[0]
    return helper.make_tensor_value_info(name or values.name, values.data_type, tensor.dims)
