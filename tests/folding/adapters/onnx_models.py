"""Build small ONNX models, and check a fold of them in onnxruntime."""

from collections import Counter

import numpy as np
import pytest

from numbn import graph

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
helper = onnx.helper


class Net:
    """Each method adds a node, and returns the name of its output."""

    def __init__(self, opset=17, dtype=np.float32, seed=0):
        self.opset, self.dtype = opset, np.dtype(dtype)
        self.rng = np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs = [], [], []
        self.counts = Counter()

    def input(self, *shape, name="x"):
        self.inputs.append(self.info(name, shape))
        return name

    def info(self, name, shape):
        element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(name, element_type, shape)

    def constant(self, values, dtype=None):
        if isinstance(values, str):
            return values
        name = f"c{len(self.initializers)}"
        array = np.asarray(values, dtype or self.dtype)
        self.initializers.append(onnx.numpy_helper.from_array(array, name))
        return name

    def random(self, *shape):
        return self.constant(self.rng.standard_normal(shape))

    def op(self, op_type, *inputs, outputs=None, **attributes):
        name = f"{op_type.lower()}{self.counts[op_type]}"
        self.counts[op_type] += 1
        inputs = [self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, outputs or [name], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x, inputs, outputs, kernel=(1, 1), bias=True, group=1, **attributes):
        weight = self.random(outputs, inputs // group, *kernel)
        biases = [self.random(outputs)] if bias else []
        return self.op("Conv", x, weight, *biases, group=group, **attributes)

    def deconv(self, x, inputs, outputs, kernel=(2, 2), group=1, **attributes):
        weight = self.random(inputs, outputs // group, *kernel)
        return self.op("ConvTranspose", x, weight, group=group, **attributes)

    def norm(self, x, channels, positive=False, **attributes):
        """A norm with random parameters. Unless `positive`, the first gamma is negative."""
        gamma = self.rng.uniform(0.5, 2, channels)
        gamma[0] *= 1 if positive else -1
        parameters = gamma, self.random(channels), self.random(channels)
        var = self.rng.uniform(0.5, 2, channels)
        return self.op("BatchNormalization", x, *parameters, var, **attributes)

    def plain_norm(self, x, gamma, beta=0):
        """A norm that computes gamma·x + beta."""
        zeros = np.zeros(len(gamma))
        return self.op("BatchNormalization", x, gamma, zeros + beta, zeros, zeros + 1, epsilon=0.0)

    def reshape(self, x, *shape):
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def model(self, *outputs, ir_version=10):
        infos = [onnx.ValueInfoProto(name=name) for name in outputs]
        body = helper.make_graph(self.nodes, "net", self.inputs, infos, self.initializers)
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in domains),
        ]
        model = helper.make_model(body, opset_imports=opsets, ir_version=ir_version)
        return onnx.shape_inference.infer_shapes(model, data_prop=True)


def run(model, inputs, outputs=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(outputs, inputs)


def random_inputs(model, batch=3):
    rng = np.random.default_rng(1)
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        if info.name not in stored:
            values = 3 * rng.standard_normal([dim.dim_value or batch for dim in tensor.shape.dim])
            inputs[info.name] = np.asarray(
                values, helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            )
    return inputs


def checked_fold(model, inputs=None, tolerance=1e-5, **options):
    """Fold, and check all that holds for every fold."""
    original = model.SerializeToString()
    folded, report = graph.fold(model, **options)
    assert model.SerializeToString() == original
    onnx.checker.check_model(folded, full_check=True)
    assert folded.graph.output == model.graph.output

    inputs = inputs or random_inputs(model)
    for before, after in zip(run(model, inputs), run(folded, inputs), strict=True):
        assert (after.dtype, after.shape) == (before.dtype, before.shape)
        np.testing.assert_allclose(after, before, 0, tolerance * max(np.abs(before).max(), 1))

    again, second_report = graph.fold(folded, **options)
    assert again == folded
    assert not second_report.folded
    return folded, report


def ops(model):
    return [node.op_type for node in model.graph.node]


def assert_folds(model, expected_ops, **options):
    folded, report = checked_fold(model, **options)
    assert ops(folded) == expected_ops.split()
    assert not report.kept
    read = {name for node in folded.graph.node for name in node.input}
    assert {tensor.name for tensor in folded.graph.initializer} <= read
    return folded


def assert_stays(model, reason, **options):
    folded, report = checked_fold(model, **options)
    assert folded == model
    (kept,) = report.kept
    assert reason in kept.reason
