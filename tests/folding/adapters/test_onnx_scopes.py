"""Norms inside ONNX subgraphs and functions."""

import numpy as np
import pytest

from numbn import graph
from numbn._folding.adapters import fold_file
from numbn.fold import FoldError

from .onnx_models import assert_stays, checked_fold, helper, onnx, ops, random_inputs


def parse(text, opset=18, ir_version=10, **stored):
    """Each of `stored` is the shape of a random, positive initializer."""
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "my": 1]>'
    function = f'<domain: "my", opset_import: ["": {opset}, "my": 1]>'
    model = onnx.parser.parse_model(header + text.replace("def ", function))
    rng = np.random.default_rng(0)
    for name, shape in stored.items():
        array = rng.uniform(0.5, 2, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def all_ops(body):
    inner = [entry.g for node in body.node for entry in node.attribute if entry.HasField("g")]
    own = [node.op_type for node in body.node if node.op_type != "Constant"]
    return own + [op for subgraph in inner for op in all_ops(subgraph)]


def fold_both_ways(model, **options):
    for flag in (True, False):
        result = checked_fold(model, random_inputs(model) | {"flag": np.array(flag)}, **options)
    return result


IMAGE = "float[N, 2, 3, 3]"
NORM = {"g": 2, "b": 2, "m": 2, "v": 2}
STORED = {"w": (2, 2, 1, 1), **NORM}
BRANCH = f"branch () => ({IMAGE} z) {{ h = Conv(x, w) z = BatchNormalization(h, g, b, m, v) }}"


def main(nodes, inputs=""):
    return f"net ({IMAGE} x{inputs}) => ({IMAGE} y) {{ {nodes} }}"


def either(then, otherwise, y="y"):
    return f"{y} = If(flag) <then_branch = {then}, else_branch = {otherwise}>"


@pytest.mark.parametrize(("opset", "ir_version"), [(18, 10), (8, 3)])
def test_both_branches_fold_and_the_constants_that_they_captured_go(opset, ir_version):
    model = parse(main(either(BRANCH, BRANCH), ", bool flag"), opset, ir_version, **STORED)
    if ir_version == 3:
        for tensor in model.graph.initializer:
            model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    folded, report = fold_both_ways(model)
    assert all_ops(folded.graph) == ["If", "Conv", "Conv"]
    assert (len(report.folded), report.kept) == (2, ())
    assert not folded.graph.initializer
    assert [info.name for info in folded.graph.input] == ["x", "flag"]


def test_a_weight_stays_for_the_branch_that_does_not_fold():
    nested = f"outer () => ({IMAGE} u) {{ {either(BRANCH, BRANCH, 'u')} }}"
    plain = f"plain () => ({IMAGE} z) {{ z = Conv(x, w) }}"
    folded, _ = fold_both_ways(parse(main(either(nested, plain), ", bool flag"), **STORED))
    assert all_ops(folded.graph) == ["If", "If", "Conv", "Conv", "Conv"]
    assert [tensor.name for tensor in folded.graph.initializer] == ["w"]


def test_a_branch_does_not_change_a_layer_outside_it():
    inner = f"inner () => ({IMAGE} z) {{ z = BatchNormalization(h, g, b, m, v) }}"
    plain = f"plain () => ({IMAGE} z) {{ z = Neg(h) }}"
    model = parse(main("h = Conv(x, w) " + either(inner, plain), ", bool flag"), **STORED)
    assert_stays(model, "outer value 'h'", inputs=random_inputs(model))


def loop(mean):
    return parse(
        main(f"""
            three = Constant <value = int64 {{3}}> ()
            y, last = Loop(three, "", x, m) <body = step (int64 i, bool go, {IMAGE} s, float[2] t)
                    => (bool on, {IMAGE} z, float[2] u) {{
                on = Identity(go)
                u = Add(t, t)
                h = Conv(s, w)
                z = BatchNormalization(h, g, b, {mean}, v)
            }}>"""),
        **STORED,
    )


def test_a_loops_body_folds_unless_a_parameter_changes_as_it_goes():
    assert all_ops(checked_fold(loop("m"))[0].graph) == ["Loop", "Identity", "Add", "Conv"]
    assert_stays(loop("t"), "its mean is not constant")


def test_a_scans_body_folds_with_initializers_of_its_own():
    model = parse(
        """net (float[T, 3, 2] x) => (float[T, 3, 2] y) {
            y = Scan(x) <num_scan_inputs = 1, body = step (float[3, 2] s) => (float[3, 2] z)
                    <float[2, 2] w = {1, 2, 3, 4}> {
                h = MatMul(s, w)
                z = BatchNormalization(h, g, b, m, v)
            }>
        }""",
        **NORM,
    )
    folded, _ = checked_fold(model)
    assert all_ops(folded.graph) == ["Scan", "MatMul", "Add"]
    assert not folded.graph.node[0].attribute[1].g.initializer


def test_a_size_that_a_body_only_declares_is_no_constant():
    model = parse(
        """net (float[T, N, 2] x) => (float[T, N, 2] y) {
            y = Scan(x) <num_scan_inputs = 1, body = step (float[7, 2] s) => (float[?, 2] z) {
                size = Size(s)
                factor = Cast <to = 1> (size)
                h = MatMul(s, w)
                z = Mul(h, factor)
            }>
        }""",
        w=(2, 2),
    )
    assert graph.fold(model)[0] == model


BLOCK = """
    def block <eps: float = 0.5> (x, w, g, b, m, v) => (y) {
        h = Conv(x, w)
        y = BatchNormalization <epsilon: float = @eps> (h, g, b, m, v)
    }"""
OWN_CONSTANTS = """
    def block <eps> (x) => (y) {
        w = Constant <value = float[2, 2, 1, 1] {1, 2, 3, 4}> ()
        p = Constant <value_floats = [0.5, 2.0]> ()
        h = Conv(x, w)
        y = BatchNormalization %s (h, p, p, p, p)
    }"""


def test_a_function_with_its_own_constants_folds_once_for_all_callers():
    model = parse(main("h = my.block(x) y = my.block(h)") + OWN_CONSTANTS % "")
    folded, report = checked_fold(model)
    assert folded.graph == model.graph
    assert all_ops(folded.functions[0]) == ["Conv"]
    assert (len(report.folded), report.kept) == (1, ())


def test_a_functions_weights_can_be_external(tmp_path):
    weight = f"float[2, 2, 9, 9] {{{', '.join(map(str, range(324)))}}}"
    block = (OWN_CONSTANTS % "").replace("float[2, 2, 1, 1] {1, 2, 3, 4}", weight)
    block = block.replace("Conv(", "Conv <pads = [4, 4, 4, 4]> (")
    model = parse(main("h = my.block(x) y = my.block(h)") + block, spare=300)
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True)
    assert fold_file(tmp_path / "in.onnx", tmp_path / "out.onnx", verify=True).report.folded
    assert (tmp_path / "out.onnx").stat().st_size < 4 * 324


def test_callers_that_set_different_attributes_each_get_their_own_fold():
    calls = "h = my.block <eps = 3.0> (x) y = my.block(h)"
    folded, _ = checked_fold(parse(main(calls) + OWN_CONSTANTS % "<epsilon: float = @eps>"))
    assert (ops(folded), list(folded.functions)) == (["Conv", "Conv"], [])


def test_callers_that_pass_different_parameters_each_get_their_own_fold():
    calls = "h = my.block(x, w, g, b, m, v) y = my.block <eps = 3.0> (h, w, v, m, b, g)"
    folded, report = checked_fold(parse(main(calls) + BLOCK, **STORED))
    assert (ops(folded), list(folded.functions)) == (["Conv", "Conv"], [])
    assert [entry.norm for entry in report.folded] == ["h", "y"]
    assert len(folded.graph.initializer) == 4


def test_a_call_in_which_nothing_folds_stays_a_call():
    calls = "h = my.block(x, w, g, b, m, v) y = my.block(h, w, g, b, mean, v)"
    model = parse(main(calls, ", float[2] mean") + BLOCK, **STORED)
    folded, report = checked_fold(model)
    assert (ops(folded), folded.functions) == (["Conv", "block"], model.functions)
    assert [(kept.norm, kept.reason) for kept in report.kept] == [("y", "its mean is not constant")]


def test_a_norm_folds_from_one_function_through_another_into_a_third():
    text = main("a = my.conv(x, w) c = my.pool(a, m) y = my.norm(c, g, b, m, v)")
    text += """
        def conv (x, w, bias) => (y) { y = Conv(x, w, bias) }
        def pool (x, ignored) => (y) { y = AveragePool <kernel_shape = [1, 1]> (x) }
        def norm (x, g, b, m, v) => (y) { y = my.inner(x, g, b, m, v) }
        def inner (x, g, b, m, v) => (y) { y = BatchNormalization(x, g, b, m, v) }
        def spare (x) => (y) { y = my.inner(x, x, x, x, x) }"""
    folded, _ = checked_fold(parse(text, **STORED))
    assert ops(folded) == ["Conv", "pool"]
    assert [function.name for function in folded.functions] == ["pool", "inner", "spare"]


def test_a_functions_second_output_is_a_second_reader():
    text = main("z, h = my.block(x, w, g, b, m, v) y = Add(z, h)") + BLOCK.replace("(y)", "(y, h)")
    assert_stays(parse(text, **STORED), "'h' is used more than once")


def test_calls_in_branches_and_branches_in_calls_fold():
    call = f"call () => ({IMAGE} z) {{ z = my.block(x, w, g, b, m, v) }}"
    text = main("y = my.choose(x, flag, w, g, b, m, v)", ", bool flag") + BLOCK
    text += f"def choose (x, flag, w, g, b, m, v) => (y) {{ {either(call, BRANCH)} }}"
    folded, report = fold_both_ways(parse(text, **STORED))
    assert (all_ops(folded.graph), report.kept) == (["If", "Conv", "Conv"], ())
    assert (list(folded.graph.initializer), list(folded.functions)) == ([], [])


def test_an_operator_set_that_only_a_function_imports_comes_along():
    block = BLOCK.replace("h = Conv(x, w)", "a = com.microsoft.Gelu(x) h = Conv(a, w)")
    model = parse(main("y = my.block(x, w, g, b, m, v)") + block, **STORED)
    model.functions[0].opset_import.add(domain="com.microsoft", version=1)
    assert ops(checked_fold(model)[0]) == ["Gelu", "Conv"]


def test_a_function_whose_operators_differ_from_the_models_is_not_opened():
    model = parse(main("y = my.block(x, w, g, b, m, v)") + BLOCK, **STORED)
    model.functions[0].opset_import[0].version = 9
    folded, report = graph.fold(model)
    assert folded == model
    assert [kept.reason for kept in report.kept] == ["its gamma is not constant"]


@pytest.mark.parametrize(
    ("body", "count", "message"),
    [
        ("y = my.f0(x)", 1, "recurse"),
        ("y = my.{next}(x)", 2000, "nest over 64 deep"),
        ("h = my.{next}(x) y = my.{next}(h)", 40, "more than 1,048,576 nodes"),
    ],
)
def test_functions_past_the_limits_are_refused(body, count, message):
    functions = (f"def f{i} (x) => (y) {{ {body.format(next=f'f{i + 1}')} }}" for i in range(count))
    with pytest.raises(FoldError, match=message):
        graph.fold(parse(main("y = my.f0(x)") + " ".join(functions)))
