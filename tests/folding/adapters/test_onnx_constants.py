"""Constants in every form that exporters write. onnxruntime says what each one holds."""

import io
import warnings

import ml_dtypes
import numpy as np
import pytest

from numbn import graph

from .onnx_models import Net, assert_folds, assert_stays, checked_fold, helper, onnx, ops

INTEGERS = {
    "i0": [0],
    "i1": [1],
    "i2": [2],
    "i3": [3],
    "back": [-1],
    "far": [-99],
    "picks": [2, -1, 0],
}
INTEGERS |= {"shifted": [1, -1]}
INTEGERS |= {"zero": 0, "one": 1, "three": 3, "odd": [-7, 7, 5], "sides": [2, -1], "empty": [3, 0]}


def scaled_conv(nodes, opset=18, shape=(2, 2, 4, 4)):
    """A conv, times the three numbers `k` that `nodes` make of a vector v and a matrix m."""
    net = Net(opset)
    conv = net.conv(net.input(*shape), 2, 3)
    net.nodes += onnx.parser.parse_graph(f"g () => () {{ {nodes} }}").node
    arrays = {name: np.array(values, np.int64) for name, values in INTEGERS.items()}
    arrays |= {"v": np.float32([0.5, 2, 3]), "m": np.float32([[1, -2, 3], [4, 5, -6]])}
    arrays |= {"half": np.float32(0.5), "nothing": np.zeros((0, 5), np.float32)}
    read = {name for node in net.nodes for name in node.input}
    net.initializers += [onnx.numpy_helper.from_array(arrays[n], n) for n in read & arrays.keys()]
    return net.model(net.op("Mul", conv, net.reshape(net.op("Cast", "k", to=1), 3, 1, 1)))


@pytest.mark.parametrize(
    "nodes",
    [
        *(f"k = {op}(v)" for op in ("Abs", "Ceil", "Exp", "Floor", "Log", "Relu", "Tanh")),
        *(f"k = {op}(odd, i2)" for op in ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min")),
        "k = Mod <fmod = 1> (odd, i2)",
        *(f"k = {op}(v)" for op in ("Cos", "Sigmoid", "Sign", "Sin")),
        "a = Trilu(m, one) b = Trilu <upper = 0> (m) c = Sub(a, b) k = ReduceSum(c, i0)",
        "k = Pow(v, back)",
        "k = Sum(v, half, v)",
        'k = Clip(v, "", half)',
        "a = Less(odd, i0) b = Equal(v, half) c = Or(a, b) d = Not(c) k = Where(d, v, half)",
        "a = Greater(v, half) k = And(a, a)",
        *(f"k = Reduce{op}(m, i0)" for op in ("L2", "Mean", "Prod", "Sum")),
        "a = ReduceL2 <keepdims = 0> (m) k = Div(v, a)",
        "k = ReduceSum <noop_with_empty_axes = 1> (v)",
        "a = MatMul(m, v) k = MatMul(a, m)",
        "k = Range(zero, three, one)",
        "k = Tile(i2, i3)",
        "k = Gather(m, back)",
        "a = Flatten <axis = 0> (m) k = Gather <axis = -1> (a, picks)",
        'k = Slice(v, back, far, "", back)',
        "a = Slice(v, far, far, i0, back) k = Expand(a, i3)",
        "k = Pad(v, shifted, half)",
        'a = Pad(m, sides, "", i0) k = ReduceSum(a, i0)',
        "a = Size(m) k = Add(odd, a)",
        "a = Reshape <allowzero = 1> (nothing, empty) b = Shape <end = 1> (a) k = Add(odd, b)",
        "a = ConstantOfShape(i3) k = Add(a, v)",
        "k = CastLike(odd, x)",
        "k = CastLike(odd, conv0)",
        "k = Shape <start = 1> (conv0)",
        "a = Size(x) k = Add(odd, a)",
    ],
)
def test_a_computed_constant_folds_and_leaves_nothing_behind(nodes):
    assert_folds(scaled_conv(nodes), "Conv")


@pytest.mark.parametrize(
    "nodes",
    [
        "k = Slice <starts = [1], ends = [9], axes = [0]> (m)",
        "k = ReduceMean <axes = [0]> (m)",
        "k = Clip <max = 1.0> (v)",
        "k = Pad <pads = [1, -1], value = 4.0> (v)",
    ],
)
def test_settings_that_are_attributes_count_too(nodes):
    assert_folds(scaled_conv(nodes, opset=9), "Conv")


@pytest.mark.parametrize(("index", "folds"), [("i1", True), ("i0", False)])
def test_a_fixed_size_is_a_constant_and_the_batchs_is_not(index, folds):
    nodes = f"a = Shape(x) b = Gather(a, {index}) k = Add(odd, b)"
    folded, _ = checked_fold(scaled_conv(nodes, shape=("N", 2, 4, 4)))
    assert ("Mul" not in ops(folded)) == folds


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool <kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1> (x)",
        'Resize(x, "", scales)',
    ],
)
def test_a_size_that_runtimes_may_round_otherwise_is_no_constant(node):
    nodes = f"scales = Constant <value_floats = [1.0, 1.0, 0.7, 0.7]> () a = {node}"
    model = scaled_conv(nodes + " k = Shape <start = 1> (a)", shape=(2, 2, 10, 10))
    assert graph.fold(model)[0] == model


def test_a_size_that_is_only_recorded_is_no_constant():
    nodes = "a = com.microsoft.Gelu(x) k = Shape <start = 1> (a)"
    model = scaled_conv(nodes, shape=(2, 2, "H", "W"))
    model.graph.value_info.append(helper.make_tensor_value_info("a", 1, [2, 2, 9, 9]))
    assert graph.fold(model)[0] == model


@pytest.mark.parametrize("indices", [[0, 2], [[0, 0], [0, 2]]])
@pytest.mark.parametrize("is_node", [False, True])
def test_a_sparse_constant_folds(indices, is_node):
    arrays = np.float32([2, -3]), np.array(indices, np.int64)
    sparse = helper.make_sparse_tensor(*map(onnx.numpy_helper.from_array, arrays, "ki"), [1, 3])
    model = scaled_conv("k = Identity(v)")
    del model.graph.node[1], model.graph.value_info[:]
    if is_node:
        model.graph.node.insert(1, helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    folded, _ = checked_fold(model)
    assert (ops(folded), list(folded.graph.sparse_initializer)) == (["Conv"], [])


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("width", [2, 32])
@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64, np.int16]
)
def test_a_weight_of_another_type_behind_a_cast_folds(dtype, width, raw):
    net = Net()
    weight = (9 * net.rng.standard_normal((width, width))).astype(dtype)
    element_type = helper.np_dtype_to_tensor_dtype(weight.dtype)
    values = weight.tobytes() if raw else weight.ravel().tolist()
    net.initializers.append(helper.make_tensor("w", element_type, weight.shape, values, raw))
    x = net.op("Gemm", net.input("N", width), net.op("Cast", "w", to=1))
    assert_folds(net.model(net.norm(x, width)), "Gemm")


def test_an_onnx_that_misreads_bfloat16_is_refused(monkeypatch):
    model = scaled_conv("k = Identity(v)")
    monkeypatch.setattr(helper, "tensor_dtype_to_np_dtype", lambda _: np.dtype(np.float32))
    with pytest.raises(ImportError, match=r"install onnx 1\.19 or newer"):
        graph.fold(model)


def test_frozen_initializers_fold_and_are_inputs_no_more():
    net = Net()
    y = net.op("PRelu", net.norm(net.conv(net.input("N", 2, 3, 3), 2, 3), 3), [0.5])
    net.inputs += [net.info(tensor.name, tensor.dims) for tensor in net.initializers]
    assert_stays(net.model(y), "--freeze-initializers")
    folded = assert_folds(net.model(y), "Conv PRelu", freeze_initializers=True)
    assert [info.name for info in folded.graph.input] == ["x"]


@pytest.mark.parametrize(
    ("dynamo", "dynamic"),
    [
        (False, False),
        (False, True),
        pytest.param(True, False, marks=pytest.mark.huge),
        (True, True),
    ],
)
def test_what_pytorchs_exporters_leave_unevaluated_folds(dynamo, dynamic):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    nn = torch.nn
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.BatchNorm2d(2), nn.ReflectionPad2d(1), nn.Conv2d(2, 4, 3, bias=False), nn.ReLU()),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1, bias=False)),
        *(nn.Upsample((8, 8), mode="bilinear"), nn.BatchNorm2d(4, affine=not dynamo), nn.ReLU()),
        *(nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    )
    net(x := torch.randn(2, 2, 5, 5) + 3)
    options = {"optimize": False} if dynamo else {"do_constant_folding": False}
    if dynamic:
        options |= {"dynamic_shapes": [{0: "N"}]} if dynamo else {"dynamic_axes": {"x": [0]}}
    with io.BytesIO() as stream, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net.eval(), (x,), stream, input_names=["x"], dynamo=dynamo, **options)
        model = onnx.load_from_string(stream.getvalue())
    assert ops(model).count("BatchNormalization") == 3
    folded, report = checked_fold(model)
    assert report.kept == ()
    assert "BatchNormalization" not in ops(folded)
