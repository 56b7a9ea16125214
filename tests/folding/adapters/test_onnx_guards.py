"""What must not fold in an ONNX model, and what must come through a fold untouched."""

import numpy as np
import pytest

from numbn import graph
from numbn.fold import FoldError

from .onnx_models import Net, assert_stays, checked_fold, helper, onnx, ops, random_inputs


def conv_and_norm(**options):
    net = Net(**options)
    conv = net.conv(net.input("N", 2, 3, 3), 2, 3)
    return net, conv, net.norm(conv, 3)


def test_a_value_with_a_second_consumer_stays():
    net, conv, norm = conv_and_norm()
    assert_stays(net.model(net.op("Add", conv, norm)), "'conv0' is used more than once")


def test_a_graph_output_stays():
    net, conv, norm = conv_and_norm()
    assert_stays(net.model(conv, norm), "'conv0' is a graph output")


def test_a_value_that_the_caller_names_stays():
    net, conv, norm = conv_and_norm()
    assert_stays(net.model(norm), "'conv0' is a graph output", outputs=[conv])
    with pytest.raises(FoldError, match="no value 'typo'"):
        graph.fold(net.model(norm), outputs=["typo"])


def test_a_norm_that_is_an_output_does_not_fold_into_the_next_layer():
    net = Net()
    norm = net.norm(net.input("N", 2, 3, 3), 2)
    assert_stays(net.model(norm, net.conv(norm, 2, 2)), "is a graph output")


def branch(net, op, *inputs):
    node = helper.make_node(op, inputs, ["result"])
    return helper.make_graph([node], "branch", [], [net.info("result", ["N", 3, 3, 3])])


def test_a_value_that_a_nested_subgraph_captures_stays():
    net, conv, norm = conv_and_norm()
    flag = net.constant(True, bool)
    inner = helper.make_node(
        "If",
        [flag],
        ["inner"],
        then_branch=branch(net, "Neg", conv),
        else_branch=branch(net, "Abs", conv),
    )
    outer = helper.make_graph([inner], "outer", [], [net.info("inner", ["N", 3, 3, 3])])
    y = net.op("If", flag, then_branch=outer, else_branch=branch(net, "Neg", norm))
    assert_stays(net.model(y, norm), "'conv0' is used by a subgraph")


def test_a_subgraph_keeps_the_constants_that_it_captures_and_its_own_norms():
    net, _, norm = conv_and_norm()
    inside = branch(net, "BatchNormalization", norm, *net.nodes[-1].input[1:])
    y = net.op(
        "If", net.constant(True, bool), then_branch=inside, else_branch=branch(net, "Neg", norm)
    )
    model = net.model(y)
    folded, report = checked_fold(model)
    assert ops(folded) == ["Conv", "If"]
    assert folded.graph.node[1] == model.graph.node[2]
    assert [kept.norm for kept in report.kept] == ["result"]


def test_a_subgraphs_own_names_are_no_captures():
    net, _, norm = conv_and_norm()
    branches = {"then_branch": branch(net, "Neg", norm), "else_branch": branch(net, "Abs", norm)}
    y = net.op("If", net.constant(True, bool), outputs=["result"], **branches)
    assert ops(checked_fold(net.model(y))[0]) == ["Conv", "If"]


@pytest.mark.parametrize("index", range(6))
def test_a_parameter_that_an_input_can_override_stays(index):
    net, _, norm = conv_and_norm()
    tensor = net.initializers[index]
    net.inputs.append(net.info(tensor.name, tensor.dims))
    assert_stays(net.model(norm), "is also a graph input")


def test_a_weight_that_is_an_input_stays():
    net = Net()
    x = net.op("Conv", net.input("N", 2, 3, 3), net.input(3, 2, 1, 1, name="w"))
    assert_stays(net.model(net.norm(x, 3)), "its weight is not constant")


def test_integers_that_are_cast_to_a_weight_stay():
    net = Net()
    weight = net.op("Cast", net.constant(np.ones((3, 2, 1, 1)), np.int8), to=1)
    x = net.op("Conv", net.input("N", 2, 3, 3), weight)
    assert_stays(net.model(net.norm(x, 3)), "fold before quantizing")


@pytest.mark.parametrize("opset", [9, 15])
def test_a_norm_in_training_mode_stays(opset):
    net = Net(opset)
    outputs = ["y", "mean", "var", "saved_mean", "saved_var"][: 5 if opset == 9 else 3]
    mode = {} if opset == 9 else {"training_mode": 1}
    y = net.norm(net.conv(net.input("N", 2, 3, 3), 2, 3), 3, outputs=outputs, **mode)
    assert_stays(net.model(y), "training mode")


def test_statistics_that_differ_by_position_stay():
    net = Net(7)
    x = net.conv(net.input("N", 3, 3, 3), 3, 3)
    y = net.op("BatchNormalization", x, *net.rng.uniform(1, 2, (4, 3, 3, 3)), spatial=0)
    assert_stays(net.model(y), "a statistic for each element")


def test_a_cap_for_each_channel_needs_opset_8():
    net = Net(7)
    x = net.op("Clip", net.norm(net.input("N", 2, 3, 3), 2, positive=True), min=0.0, max=6.0)
    assert_stays(net.model(net.conv(x, 2, 2)), "needs opset 8", partial=True)


def test_a_dropout_in_training_mode_is_not_transparent():
    net = Net()
    x = net.op("Dropout", net.conv(net.input("N", 2, 3, 3), 2, 3), 0, net.constant(True, bool))
    assert_stays(net.model(net.norm(x, 3)), "training mode")


def test_a_setting_of_a_transparent_node_is_not_its_data():
    net = Net()
    ratio = net.op("Mul", net.input(name="ratio"), 0.01)
    model = net.model(net.conv(net.op("Dropout", net.input("N", 2, 3, 3), ratio), 2, 3))
    inputs = random_inputs(model) | {"ratio": np.array(1, np.float32)}
    assert checked_fold(model, inputs)[0] == model


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 1, 1, 1)])
def test_a_vector_along_another_axis_stays(shape):
    net = Net()
    x = net.op("Mul", net.conv(net.input(3, 3, 3, 3), 3, 3), net.random(*shape))
    assert_stays(net.model(x), "another axis")


@pytest.mark.parametrize("shape", [(3, 3, 1), (1, 1, 1, 1, 1), (1, 3, 1, 1, 1)])
def test_a_constant_with_more_axes_stays(shape):
    net = Net()
    model = net.model(net.op("Mul", net.conv(net.input(3, 3, 3, 3), 3, 3), net.random(*shape)))
    assert checked_fold(model)[0] == model


def test_a_constant_that_makes_more_channels_stays():
    net = Net()
    x = net.op("Mul", net.conv(net.input("N", 2, 3, 3), 2, 1), net.random(3, 1, 1))
    assert_stays(net.model(net.conv(x, 3, 2)), "larger shape")


def test_dividing_by_a_value_is_no_scaling():
    net = Net()
    model = net.model(net.op("Div", 2, net.conv(net.input("N", 2, 3, 3), 2, 3)))
    assert checked_fold(model)[0] == model


def test_a_norm_over_the_rows_of_a_matmul_stays():
    net = Net()
    x = net.op("MatMul", net.input("N", 4, 4), net.random(4, 4))
    assert_stays(net.model(net.norm(x, 4)), "another axis")


def test_a_norm_over_the_rows_of_a_transposed_gemm_stays():
    net = Net()
    x = net.op("Gemm", net.norm(net.input(4, 4), 4), net.random(4, 4), transA=1)
    assert_stays(net.model(x), "another axis")


def test_a_norm_of_flattened_positions_stays():
    net = Net()
    x = net.op("Flatten", net.conv(net.input("N", 2, 2, 2), 2, 3))
    assert_stays(net.model(net.norm(x, 12)), "several axes")


def test_a_concat_folds_into_all_its_branches_or_none():
    net = Net()
    x = net.input("N", 2, 3, 3)
    x = net.op("Concat", net.conv(x, 2, 3), net.op("Relu", net.conv(x, 2, 1)), axis=1)
    assert_stays(net.model(net.norm(x, 4)), "Relu 'relu0' is no layer")


def test_a_concat_of_one_value_twice_stays():
    net = Net()
    x = net.conv(net.input("N", 2, 3, 3), 2, 2)
    assert_stays(net.model(net.norm(net.op("Concat", x, x, axis=1), 4)), "more than once")


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("conv", {"pads": [0, 0, 0, 1]}),
        ("conv", {"auto_pad": "SAME_LOWER"}),
        ("deconv", {}),
        ("deconv", {"pads": [1] * 4, "strides": [2, 2]}),
        ("deconv", {"pads": [1] * 4, "dilations": [2, 2]}),
        ("deconv", {"pads": [1] * 4, "strides": [2, 2], "output_padding": [1, 1]}),
        ("deconv", {"auto_pad": "SAME_UPPER"}),
        ("deconv", {"output_shape": [6, 6]}),
    ],
)
def test_only_the_scale_moves_into_a_layer_whose_borders_differ(op, attributes):
    net = Net()
    x = net.norm(net.input("N", 2, 5, 5), 2)
    model = net.model(getattr(net, op)(x, 2, 2, (2, 2), **attributes))
    assert_stays(model, "the shift cannot move")
    assert graph.fold(model)[1].kept[0].reason.endswith(". A partial fold moves the scale alone.")
    assert ops(checked_fold(model, partial=True)[0])[0] == "Add"


@pytest.mark.parametrize(
    ("gamma", "low", "reason"),
    [([1, -1], 0, "negative"), ([1, 0], 0, "zero"), ([1, 2], -1, "does not clip at zero")],
)
def test_a_scale_that_does_not_commute_with_a_clamp_stays(gamma, low, reason):
    net = Net()
    x = net.op("Clip", net.plain_norm(net.input("N", 2, 3, 3), gamma, 1), low, 6)
    assert_stays(net.model(net.conv(x, 2, 2)), reason, partial=True)


def test_a_float16_weight_that_would_overflow_stays():
    net = Net(dtype=np.float16)
    model = net.model(net.plain_norm(net.op("Conv", net.input(1, 1, 1, 1), [[[[1000]]]]), [1000]))
    inputs = {"x": np.full((1, 1, 1, 1), 0.01, np.float16)}
    assert_stays(model, "not finite in float16", inputs=inputs)


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_float16_weight_that_would_vanish_stays(side):
    net = Net(dtype=np.float16)
    x, weight = net.input("N", 2), np.full((2, 2), 1e-3)
    if side == "before":
        y = net.op("MatMul", net.plain_norm(x, [1e-4, 1e-4]), weight)
    else:
        y = net.plain_norm(net.op("MatMul", x, weight), [1e-4, 1e-4])
    model, inputs = net.model(y), {"x": np.full((1, 2), 5e4, np.float16)}
    assert_stays(model, "underflows in float16", inputs=inputs)


def test_an_empty_auto_pad_leaves_the_pads_in_force():
    net = Net()
    norm = net.norm(net.input("N", 2, 3, 3), 2)
    y = net.conv(norm, 2, 2, (3, 3), pads=[1, 1, 1, 1], auto_pad="")
    assert_stays(net.model(y), "the shift cannot move")


def test_float16_scales_whose_product_would_vanish_do_not_merge():
    net = Net(dtype=np.float16)
    model = net.model(net.op("Mul", net.op("Mul", net.input(1), 1e-4), 1e-4))
    assert checked_fold(model, {"x": np.array([6e4], np.float16)})[0] == model


def test_arithmetic_on_integers_is_no_norm():
    net = Net()
    model = net.model(
        net.op("Mul", net.op("Shape", net.input("N", 2)), net.constant([1, 2], np.int64))
    )
    assert checked_fold(model) == (model, graph.Report((), ()))


def test_a_negative_variance_stays():
    net = Net()
    x = net.op("BatchNormalization", net.conv(net.input(1, 1, 1, 1), 1, 1), [1], [0], [0], [-1])
    (kept,) = graph.fold(net.model(x))[1].kept
    assert "not positive" in kept.reason


def test_stale_recorded_shapes_are_not_believed():
    net = Net()
    x = net.op("Mul", net.op("Relu", net.input("N", 1, 3, 3)), net.random(3, 1, 1))
    model = net.model(net.conv(x, 3, 2))
    model.graph.value_info[0].type.tensor_type.shape.dim[1].dim_value = 3
    assert ops(graph.fold(model)[0]) == ["Relu", "Mul", "Conv"]


def test_unknown_operators_functions_and_metadata_come_through():
    net = Net()
    x = net.op("Conv", net.input("N", 2, 3, 3), domain="com.example", doc_string="not a Conv")
    x = net.op("Gelu", net.norm(net.conv(x, 2, 3), 3), domain="com.microsoft")
    net.random(7)  # unused from the start, so not for a fold to remove
    model = net.model(x)
    model.graph.output[0].CopyFrom(net.info(x, ["N", 3, 3, 3]))
    body = [helper.make_node("Neg", ["a"], ["b"])]
    model.functions.append(
        helper.make_function("com.example", "Conv", ["a"], ["b"], body, model.opset_import[:1])
    )
    model.doc_string, model.graph.doc_string, model.graph.node[1].doc_string = "abc"
    helper.set_model_props(model, {"licence": "MIT"})

    folded, _ = checked_fold(model)
    assert folded.graph.node[::2] == model.graph.node[::3]
    assert folded.graph.node[1].doc_string == "c"
    assert model.graph.initializer[-1] in folded.graph.initializer
    for message in (folded, model):
        for field in ("node", "initializer", "value_info"):
            message.graph.ClearField(field)
    assert folded == model


def test_the_layers_tell_the_rank_after_an_operator_with_no_shape_inference():
    net = Net()
    x = net.norm(net.op("Gelu", net.input("N", 2, 3, 3), domain="com.microsoft"), 2)
    x = net.norm(net.conv(x, 2, 3), 3)
    model = net.model(x)
    model.graph.output[0].CopyFrom(net.info(x, ["N", 3, 3, 3]))
    assert ops(checked_fold(model)[0]) == ["Gelu", "Conv"]


def test_a_constant_past_the_limit_is_not_evaluated():
    net = Net()
    weight = net.op("ConstantOfShape", net.constant([3, 2, 10**6, 10**6], np.int64))
    model = net.model(net.norm(net.op("Conv", net.input("N", 2, "H", "W"), weight), 3))
    folded, report = graph.fold(model)
    assert folded == model
    assert "past the limit on evaluating constants, 268,435,456 numbers" in report.kept[0].reason


def test_names_stay_text_in_the_report():
    net = Net()
    y = net.norm(net.op("Relu", net.input("N", 2), name="\x1b[2J"), 2, name="a\nb")
    text = str(graph.fold(net.model(y))[1])
    assert "\x1b" not in text
    assert text.startswith(r"kept 'a\nb': Before it: Relu '\x1b[2J'")


def break_cycle(model):
    model.graph.node[0].input[0] = model.graph.node[1].output[0]


def break_reference(model):
    model.graph.node[0].input[0] = "nowhere"


def break_uniqueness(model):
    model.graph.node.append(model.graph.node[0])


def break_arity(model):
    del model.graph.node[1].input[2:]


def break_tensor(model):
    model.graph.initializer[0].raw_data = b"1234"


def break_opset(model):
    model.opset_import[0].version = 6


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (break_cycle, "has a cycle"),
        (break_reference, "nothing defines 'nowhere'"),
        (break_uniqueness, "defines 'conv0' twice"),
        (break_arity, "BatchNormalization 'batchnormalization0' is malformed"),
        (break_tensor, "Conv 'conv0' is malformed"),
        (break_opset, "has opset 6"),
        (lambda model: model.Clear(), "has no graph"),
    ],
)
def test_a_broken_model_is_refused(damage, message):
    net, _, norm = conv_and_norm()
    damage(model := net.model(norm))
    with pytest.raises(FoldError, match=message):
        graph.fold(model)


def test_external_data_that_was_not_loaded_is_not_looked_for(tmp_path):
    net, _, norm = conv_and_norm()
    onnx.save(net.model(norm), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    folded, report = graph.fold(model)
    assert folded == model
    assert "was not loaded" in report.kept[0].reason


def test_anything_but_a_graph_is_a_type_error():
    with pytest.raises(TypeError, match="or a GraphDef, got str"):
        graph.fold("model.onnx")


@pytest.mark.parametrize("partial", [False, True])
def test_a_norm_whose_mean_would_cost_the_next_layer_its_digits_stays(partial):
    net = Net()
    y = net.op("BatchNormalization", net.input("N", 2), [1, 1], [0, 0], [2015, 2015], [1, 1])
    assert_stays(net.model(net.op("Gemm", y, net.random(2, 2))), "mean is large", partial=partial)


def test_subtracting_a_large_mean_stays_ahead_of_the_scale():
    net = Net()
    model = net.model(net.op("Mul", net.op("Sub", net.input("N", 2), [1e6, 1e6]), [0.3, 0.7]))
    checked_fold(model, {"x": np.float32([[1e6 + 1, 1e6 - 2]])})
