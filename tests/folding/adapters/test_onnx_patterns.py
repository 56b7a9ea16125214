"""What folds in an ONNX model. Every case runs before and after in onnxruntime."""

import numpy as np
import pytest

from numbn import graph
from numbn._folding.rules.report import Folded

from .onnx_models import Net, assert_folds, checked_fold, onnx, ops, random_inputs, run


@pytest.mark.parametrize("opset", [7, 8, 9, 11, 13, 14, 15, 18, 21, 24])
@pytest.mark.parametrize("bias", [True, False])
def test_a_norm_folds_into_the_conv_before_it_in_every_opset(opset, bias):
    net = Net(opset)
    x = net.conv(net.input("N", 4, 6, 6), 4, 6, (3, 3), bias, group=2, pads=[1] * 4, strides=[2, 2])
    assert_folds(net.model(net.norm(x, 6, epsilon=1e-2)), "Conv")


def test_the_newest_opset_folds():
    net = Net(onnx.defs.onnx_opset_version())
    model = net.model(
        net.norm(net.conv(net.input(1, 2, 3, 3), 2, 2), 2), ir_version=onnx.IR_VERSION
    )
    folded, _ = graph.fold(model)
    onnx.checker.check_model(folded, full_check=True)
    assert ops(folded) == ["Conv"]


@pytest.mark.parametrize("kernel", [(3,), (2, 3), (1, 2, 3)])
@pytest.mark.parametrize("group", [1, 2, 4])
def test_convolutions_take_norms_from_both_sides(kernel, group):
    net = Net()
    x = net.norm(net.input("N", 4, *[5] * len(kernel)), 4)
    assert_folds(net.model(net.norm(net.conv(x, 4, 8, kernel, group=group), 8)), "Conv")


@pytest.mark.parametrize("group", [1, 2])
def test_a_norm_folds_into_the_deconv_before_it(group):
    net = Net()
    x = net.deconv(net.input("N", 4, 3, 3), 4, 4, group=group, strides=[2, 2])
    assert_folds(net.model(net.norm(x, 4)), "ConvTranspose")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (np.float64, 1e-13)])
def test_weights_keep_their_type(dtype, tolerance):
    net = Net(dtype=dtype)
    model = net.model(net.norm(net.op("Gemm", net.input("N", 4), net.random(4, 3)), 3))
    folded = assert_folds(model, "Gemm", tolerance=tolerance)
    assert {onnx.numpy_helper.to_array(t).dtype for t in folded.graph.initializer} == {net.dtype}


@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
@pytest.mark.parametrize("c", [None, (), (1,), (4,), (1, 4), (4, 1), (4, 4)])
def test_a_square_gemm_folds_with_all_its_attributes(trans_a, trans_b, c):
    net = Net()
    x = net.input(4, 4)
    x = net.op("Add", net.op("Mul", x, net.random(4, 1)), 1) if trans_a else net.norm(x, 4)
    parameters = [net.random(4, 4), *([] if c is None else [net.random(*c)])]
    x = net.op("Gemm", x, *parameters, alpha=0.7, beta=-1.3, transA=trans_a, transB=trans_b)
    assert_folds(net.model(net.norm(x, 4)), "Gemm")


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="Gemm takes only matrices")
@pytest.mark.parametrize(("trans_a", "norms_left"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("c", [(4,), (4, 1, 1), (1, 4, 4)])
def test_a_gemm_of_higher_rank_folds_along_its_last_axis_alone(trans_a, norms_left, c):
    from onnx.reference import ReferenceEvaluator  # onnxruntime is some opsets behind

    net = Net(29)
    x = net.op("Gemm", net.input(4, 4, 4), net.random(4, 4), net.random(*c), transA=trans_a)
    model = net.model(net.norm(net.op("Identity", net.op("Mul", x, net.random(4))), 4))
    folded, report = graph.fold(model)
    assert len(report.kept) == norms_left
    before, after = (ReferenceEvaluator(m).run(None, random_inputs(m)) for m in (model, folded))
    np.testing.assert_allclose(after, before, 0, 1e-4)


def test_matmul_and_add_take_norms_from_both_sides():
    net = Net()
    x = net.op("MatMul", net.norm(net.input("N", 4), 4), net.random(4, 4))
    assert_folds(net.model(net.norm(net.op("Add", x, net.random(4)), 4)), "MatMul Add")


def test_matmul_and_its_bias_are_left_as_they_are():
    net = Net()
    x = net.op("Add", net.op("MatMul", net.input("N", 5, 4), net.random(4, 4)), net.random(4))
    model = net.model(net.op("MatMul", x, net.random(4, 2)))
    assert checked_fold(model)[0] == model


def test_constant_arithmetic_folds_with_the_constant_on_either_side():
    net = Net()
    x = net.conv(net.input("N", 2, 3, 3), 2, 3)
    x = net.op("Div", net.op("Sub", x, net.random(3, 1, 1)), [[[2]], [[-3]], [[4]]])
    x = net.op("Sub", 5, net.op("Mul", net.random(1, 3, 1, 1), x))
    assert_folds(net.model(net.op("Add", [0.5], x)), "Conv")


def test_computed_constants_are_evaluated_and_then_removed():
    net = Net()
    axes = net.op("Constant", value_ints=[1, 2])
    weight = net.op("Cast", net.constant(net.rng.standard_normal((2, 3, 1, 1)), np.float16), to=1)
    weight = net.op("Identity", net.op("Transpose", weight, perm=[1, 0, 2, 3]))
    bias = net.op("Expand", net.op("Constant", value_float=0.5), net.op("Shape", weight, end=1))
    scale = net.op("Reciprocal", net.op("Sqrt", net.op("Concat", [1, 2], [3], axis=0)))
    x = net.op("Conv", net.input("N", 2, 3, 3), weight, bias)
    assert_folds(net.model(net.op("Mul", x, net.op("Unsqueeze", scale, axes))), "Conv")


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_a_norm_folds_through_a_concat_on_any_axis(axis):
    net = Net()
    x = net.input("N", 2, 3, 3)
    widths = (1, 2, 3) if axis % 4 == 1 else (6, 6, 6)
    parts = [net.conv(x, 2, width) for width in widths]
    model = net.model(net.norm(net.op("Concat", *parts, axis=axis), 6))
    assert_folds(model, "Conv Conv Conv Concat")


def test_a_norm_folds_through_nested_concats_with_norms_of_their_own():
    net = Net()
    x = net.input("N", 2, 3, 3)
    inner = net.norm(net.op("Concat", net.conv(x, 2, 1), net.conv(x, 2, 2), axis=1), 3)
    model = net.model(net.norm(net.op("Concat", inner, net.conv(x, 2, 2), axis=1), 5))
    assert_folds(model, "Conv Conv Concat Conv Concat")


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_norm_folds_through_a_flatten_into_the_next_layer(channels_last):
    net = Net()
    x = net.norm(net.input("N", 3, 3, 3), 3)
    x = net.op("Transpose", x, perm=[0, 2, 3, 1]) if channels_last else x
    x = net.op("Gemm", net.op("Dropout", net.op("Flatten", x)), net.random(27, 2))
    assert_folds(net.model(x), "Transpose " * channels_last + "Flatten Dropout Gemm")


def test_reading_a_shape_is_no_use_of_a_value():
    net = Net()
    x = net.norm(net.input("N", 3, 2, 2), 3)
    shape = net.op("Concat", net.op("Shape", x, end=1), net.constant([-1], np.int64), axis=0)
    x = net.op("Gemm", net.op("Reshape", x, shape), net.random(12, 2))
    assert_folds(net.model(x), "Shape Concat Reshape Gemm")


def test_a_norm_folds_through_a_reshape_into_the_layer_before_it():
    net = Net()
    x = net.reshape(net.op("Gemm", net.input("N", 5), net.random(5, 12)), -1, 3, 2, 2)
    assert_folds(net.model(net.norm(x, 3)), "Gemm Reshape")


@pytest.mark.parametrize(
    ("op", "kernel", "attributes"),
    [
        ("conv", (3, 3), {"strides": [2, 2], "dilations": [2, 1]}),
        ("conv", (3, 3), {"auto_pad": "VALID"}),
        ("conv", (1, 1), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("deconv", (1, 1), {}),
        ("deconv", (3, 2), {"pads": [2, 1, 2, 1], "group": 2}),
        ("deconv", (2, 2), {"pads": [2] * 4, "dilations": [2, 2]}),
    ],
)
def test_a_norm_folds_into_a_next_layer_whose_outputs_all_see_every_tap(op, kernel, attributes):
    net = Net()
    x = getattr(net, op)(net.norm(net.input("N", 4, 7, 7), 4), 4, 2, kernel, **attributes)
    assert_folds(net.model(x), "Conv" if op == "conv" else "ConvTranspose")


def test_a_bare_scale_folds_into_a_padded_conv():
    net = Net()
    x = net.op("Div", net.input("N", 3, 4, 4), 255)
    assert_folds(net.model(net.conv(x, 3, 2, (3, 3), pads=[1] * 4)), "Conv")


def test_neighbours_with_nowhere_to_go_merge_into_one_norm():
    net = Net()
    x = net.norm(net.op("Mul", net.input("N", 3, 2, 2), net.random(3, 1, 1)), 3)
    folded, report = checked_fold(net.model(net.op("Add", net.norm(x, 3), net.random(3, 1, 1))))
    assert ops(folded) == ["BatchNormalization"]
    assert report.folded == (Folded("batchnormalization1", ("batchnormalization0",)),)
    assert [kept.norm for kept in report.kept] == ["batchnormalization0"]


def test_arithmetic_with_nowhere_to_go_merges_into_a_product_and_a_sum():
    net = Net()
    x = net.op("Div", net.op("Sub", net.input("N", 3), net.random(3)), 4)
    folded, _ = checked_fold(net.model(net.op("Add", net.op("Mul", x, net.random(3)), 1)))
    assert ops(folded) == ["Mul", "Add"]


@pytest.mark.parametrize(
    ("opset", "clamp", "expected"),
    [
        (17, None, "Add Conv"),
        (17, "Relu", "Add Relu Conv"),
        (17, (0,), "Add Clip Conv"),
        (17, (0, 6), "Add Relu Min Conv"),
        (17, (0, 1), "Add Relu Min Conv"),
        (7, "Relu", "Add Relu Conv"),
        (8, (0, 6), "Add Relu Min Conv"),
    ],
)
def test_a_partial_fold_moves_the_scale_through_padding_and_clamps(opset, clamp, expected):
    net = Net(opset)
    x = net.norm(net.input("N", 3, 4, 4), 3, positive=clamp is not None)
    if clamp == "Relu":
        x = net.op("Relu", x)
    elif clamp:
        x = net.op("Clip", x, *clamp) if opset >= 11 else net.op("Clip", x, min=0.0, max=6.0)
    model = net.model(net.conv(x, 3, 2, (3, 3), pads=[1] * 4))
    assert_folds(model, expected, partial=True)
    assert [entry.partial for entry in graph.fold(model, partial=True)[1].folded] == [True]


def test_a_partial_fold_caps_a_clamp_that_comes_after_a_flatten():
    net = Net()
    x = net.op("Clip", net.op("Flatten", net.norm(net.input("N", 3, 2, 2), 3, positive=True)), 0, 2)
    model = net.model(net.op("Gemm", x, net.random(12, 2)))
    assert_folds(model, "Add Flatten Relu Min Gemm", partial=True)


def test_before_ir_version_4_initializers_are_inputs_and_still_constant():
    net = Net(opset=9)
    y = net.norm(net.conv(net.input("N", 2, 3, 3), 2, 3), 3)
    net.inputs += [net.info(tensor.name, tensor.dims) for tensor in net.initializers]
    folded = assert_folds(net.model(y, ir_version=3), "Conv")
    assert [info.name for info in folded.graph.input] == ["x", *folded.graph.node[0].input[1:]]


@pytest.mark.parametrize("opset", [7, 8])
def test_statistics_for_each_element_fold_if_the_positions_agree(opset):
    net = Net(opset)
    x = net.conv(net.input("N", 2, 3, 3), 2, 3)
    parameters = net.rng.uniform(1, 2, (4, 3, 1, 1)) + np.zeros((3, 3))
    assert_folds(net.model(net.op("BatchNormalization", x, *parameters, spatial=0)), "Conv")


def test_a_norm_with_statistics_for_each_element_takes_in_its_neighbour():
    net = Net(7)
    parameters = net.rng.uniform(1, 2, (4, 3, 1, 1)) + np.zeros((3, 3))
    x = net.op("BatchNormalization", net.input("N", 3, 3, 3), *parameters, spatial=0)
    assert ops(checked_fold(net.model(net.norm(x, 3)))[0]) == ["BatchNormalization"]


def test_nodes_in_any_order_fold():
    net = Net()
    model = net.model(net.op("Relu", net.norm(net.conv(net.input("N", 2, 3, 3), 2, 3), 3)))
    model.graph.node.reverse()
    assert_folds(model, "Conv Relu")


class TestKnownAnswers:
    """Small cases that other optimizers get wrong."""

    def answer(self, net, outputs, x, expected_ops, **options):
        folded, _ = checked_fold(net.model(*outputs), **options)
        assert ops(folded) == expected_ops.split()
        results = run(folded, {"x": np.reshape(x, (1, -1, 1, 1)).astype(np.float32)})
        return np.concatenate(results).ravel().tolist()

    def test_grouped_deconv(self):
        net = Net()
        x = net.op("ConvTranspose", net.input(1, 2, 1, 1), np.ones((2, 2, 1, 1)), group=2)
        y = net.plain_norm(x, [1, 2, 3, 4])
        assert self.answer(net, [y], [1, 1], "ConvTranspose") == [1, 2, 3, 4]

    def test_square_deconv(self):
        net = Net()
        y = net.plain_norm(
            net.op("ConvTranspose", net.input(1, 2, 1, 1), np.ones((2, 2, 1, 1))), [1, 2]
        )
        assert self.answer(net, [y], [1, 0], "ConvTranspose") == [1, 2]

    def test_the_next_bias_comes_from_the_unscaled_weight(self):
        net = Net()
        y = net.op("Conv", net.plain_norm(net.input(1, 1, 1, 1), [2], 3), [[[[1]]]])
        assert self.answer(net, [y], [0], "Conv") == [3]

    def test_a_negative_gamma_does_not_pass_a_relu(self):
        net = Net()
        y = net.op("Conv", net.op("Relu", net.plain_norm(net.input(1, 1, 1, 1), [-1])), [[[[1]]]])
        assert self.answer(net, [y], [1], "BatchNormalization Relu Conv", partial=True) == [0]

    def test_a_zero_gamma_folds_into_the_layer_before(self):
        net = Net()
        y = net.plain_norm(net.op("Conv", net.input(1, 1, 1, 1), [[[[1]]]]), [0], 1)
        assert self.answer(net, [y], [5], "Conv") == [1]

    def test_a_residual_around_a_norm(self):
        net = Net()
        x = net.op("Conv", net.input(1, 1, 1, 1), [[[[1]]]])
        y = net.op("Add", net.plain_norm(x, [2]), x)
        assert self.answer(net, [y], [1], "Conv BatchNormalization Add") == [3]

    def test_one_weight_under_two_norms(self):
        net = Net()
        x, weight = net.input(1, 1, 1, 1), net.constant([[[[1]]]])
        ys = [net.plain_norm(net.op("Conv", x, weight), [gamma]) for gamma in (2, 3)]
        ys.append(net.op("Conv", x, weight))
        assert self.answer(net, ys, [1], "Conv Conv Conv") == [2, 3, 1]
