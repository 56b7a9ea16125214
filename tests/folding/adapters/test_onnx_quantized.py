"""Weights behind a DequantizeLinear keep their integers, and their scale takes the norm."""

import numpy as np
import pytest

from numbn import graph
from numbn._folding.adapters import fold_file

from ...torch.architectures import torchvision
from .onnx_models import (
    Net,
    assert_folds,
    assert_stays,
    checked_fold,
    onnx,
    onnxruntime,
    ops,
    random_inputs,
)

pytestmark = pytest.mark.filterwarnings("ignore")

INTEGERS = np.arange(-45, 45, 10).reshape(3, 3, 1, 1)


def dequantized(net, integers=INTEGERS, scale=(0.1, 0.2, 0.3), zero=0, dtype=np.int8, **axis):
    zeros = net.constant(np.full(np.shape(scale), zero), dtype)
    return net.op("DequantizeLinear", net.constant(integers + zero, dtype), scale, zeros, **axis)


def operands(model):
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    return [arrays[name] for name in model.graph.node[0].input]


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, 0), (np.uint8, 100)])
@pytest.mark.parametrize("scale", [0.1, (0.1, 0.2, 0.3)])
def test_the_scale_takes_the_norm_and_stays_positive(dtype, zero, scale):
    net = Net()
    weight = dequantized(net, INTEGERS, scale, zero, dtype, axis=0)
    y = net.plain_norm(net.op("Conv", net.input("N", 3, 2, 2), weight), [2, -3, 0], 1)
    integers, new_scale, zeros = operands(assert_folds(net.model(y), "DequantizeLinear Conv"))
    assert (integers.dtype, zeros.tolist()) == (dtype, [zero] * 3)
    np.testing.assert_array_equal(integers, zero + INTEGERS * np.reshape([1, -1, 0], (3, 1, 1, 1)))
    np.testing.assert_allclose(new_scale, np.multiply(scale, [2, 3, 1]), 1e-6)


@pytest.mark.parametrize(
    ("op", "axis", "attributes"),
    [("ConvTranspose", 1, {}), ("Gemm", 0, {"transB": 1}), ("Gemm", -1, {}), ("MatMul", 1, {})],
)
def test_every_kind_of_layer(op, axis, attributes):
    net, rank = Net(), 4 if op == "ConvTranspose" else 2
    weight = dequantized(net, INTEGERS.reshape(INTEGERS.shape[:rank]), axis=axis)
    y = net.op(op, net.input("N", *[3] * (rank - 1)), weight, **attributes)
    assert_folds(net.model(net.norm(y, 3)), f"DequantizeLinear {op}" + " Add" * (op == "MatMul"))


def test_a_quantized_bias_and_a_weight_that_the_graph_quantizes():
    net = Net()
    settings = [0.5, 0.25, 0.01], net.constant([0, 0, 0], np.int8)
    integers = net.op("QuantizeLinear", INTEGERS / 20, *settings, axis=0)  # with ties and overflows
    weight = net.op("DequantizeLinear", integers, *settings, axis=0)
    bias = dequantized(net, np.array([1000, -5, 7]), dtype=np.int32, axis=0)
    y = net.plain_norm(net.op("Conv", net.input("N", 3, 2, 2), weight, bias), [-1, 2, 3])
    assert operands(assert_folds(net.model(y), "DequantizeLinear Conv"))[0].dtype == np.int8


@pytest.mark.parametrize(
    ("opset", "settings", "reason"),
    [
        (17, {"integers": INTEGERS - 83, "axis": 0}, "negated weight does not fit int8"),
        (17, {"axis": 1}, "along another axis"),
        (12, {"scale": 0.1}, "needs opset 13"),
        (21, {"dtype": np.int16, "axis": 0}, "not to 8 bits"),
    ],
)
def test_the_norm_stays(opset, settings, reason):
    net = Net(opset)
    y = net.op("Conv", net.input("N", 3, 2, 2), dequantized(net, **settings))
    assert_stays(net.model(net.norm(y, 3)), reason)


def test_a_norm_before_a_quantized_layer_stays():
    net = Net()
    y = net.op("Conv", net.norm(net.input("N", 3, 2, 2), 3), dequantized(net, axis=0))
    assert_stays(net.model(y), "its inputs cannot be scaled")


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(("gamma", "folds"), [(1e-3, True), (1e-9, False)])
def test_the_result_is_right_when_onnxruntime_runs_it_in_integers(gamma, folds, pooled):
    net, step = Net(), 0.05

    def rounded(x):
        settings = step, net.constant(128, np.uint8)
        return net.op("DequantizeLinear", net.op("QuantizeLinear", x, *settings), *settings)

    x = rounded(net.input("N", 3, 2, 2))
    x = net.op("MaxPool", x, kernel_shape=[2, 2]) if pooled else x
    y = net.op("Conv", x, dequantized(net, scale=[0.01] * 3, axis=0))
    model = net.model(rounded(net.plain_norm(y, [1, 1, gamma], 1.5)))
    folded, report = graph.fold(model)
    before, after = (
        onnxruntime.InferenceSession(each.SerializeToString()).run(None, random_inputs(model))
        for each in (model, folded)
    )
    np.testing.assert_allclose(after, before, 0, 1.01 * step)
    assert bool(report.folded) == folds


def test_a_shared_weight_is_copied():
    net = Net()
    weight = dequantized(net, axis=0)
    y = net.norm(net.op("Conv", net.input("N", 3, 2, 2), weight), 3)
    folded, _ = checked_fold(net.model(net.op("Conv", net.op("Relu", y), weight)))
    assert ops(folded) == ["DequantizeLinear", "DequantizeLinear", "Conv", "Relu", "Conv"]


def test_verification_bypasses_the_rounding_of_activations(tmp_path):
    net = Net()
    y = net.norm(net.op("Conv", net.input(64, 3, 64, 64), dequantized(net, axis=0)), 3)
    settings = 0.5, net.constant(0, np.int8)
    model = net.model(net.op("DequantizeLinear", net.op("QuantizeLinear", y, *settings), *settings))
    onnx.save(model, tmp_path / "model.onnx")
    outcome = fold_file(tmp_path / "model.onnx", tmp_path / "folded.onnx", verify=True)
    assert 0 < outcome.difference < 1e-3  # with rounding it would be 0, or a step of 0.5
    assert ops(onnx.load(tmp_path / "folded.onnx"))[-2:] == ["QuantizeLinear", "DequantizeLinear"]


@pytest.mark.huge
def test_a_quantization_aware_resnet18(tmp_path):
    torch = pytest.importorskip("torch")
    models = torchvision().models.quantization
    quantization = torch.ao.quantization
    torch.manual_seed(0)
    model = models.resnet18(num_classes=10)
    model.fuse_model(is_qat=True)
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
    quantization.prepare_qat(model, inplace=True)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.uniform_(0.5, 1.5)
    with torch.no_grad():
        for _ in range(10):
            model(x := torch.randn(8, 3, 64, 64))
    model.apply(quantization.disable_observer).eval()
    source, output = tmp_path / "model.onnx", tmp_path / "folded.onnx"
    torch.onnx.export(model, (x,), source, dynamo=False, opset_version=17)
    assert ops(onnx.load(source)).count("BatchNormalization") == 20

    outcome = fold_file(source, output, verify=True)
    assert outcome.difference < 1e-4
    folded = onnx.load(output)
    assert (len(outcome.report.folded), outcome.report.kept) == (20, ())
    types = {tensor.name: tensor.data_type for tensor in folded.graph.initializer}
    makers = {node.output[0]: node for node in folded.graph.node}
    weights = [makers[node.input[1]] for node in folded.graph.node if node.op_type == "Conv"]
    assert [types[node.input[0]] for node in weights] == [onnx.TensorProto.INT8] * 20
