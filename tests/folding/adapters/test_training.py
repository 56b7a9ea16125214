"""ONNX models on minibatch statistics, and their recalibration."""

import numpy as np
import pytest

from numbn import graph
from numbn.fold import FoldError

from ...reference import Reference
from .onnx_models import Net, onnx, ops, run

rng = np.random.default_rng(0)


def arrays(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def statistics(model):
    norms = (node for node in model.graph.node if node.op_type == "BatchNormalization")
    return [[arrays(model)[name] for name in node.input[3:]] for node in norms]


def one_norm(*shape, **options):
    net = Net(**options)
    return net.model(net.norm(net.input("N", *shape), shape[0], epsilon=0.25))


@pytest.mark.parametrize("opset", [7, 9, 15, 18])
@pytest.mark.parametrize("shape", [(3,), (3, 5), (3, 4, 5)])
@pytest.mark.parametrize("eps", [None, 1e-3])
def test_the_training_graph_matches_the_reference(opset, shape, eps):
    model = one_norm(*shape, opset=opset)
    original = model.SerializeToString()
    training, mapping = graph.to_training(model, eps=eps)
    assert model.SerializeToString() == original
    onnx.checker.check_model(training, full_check=True)

    _, gamma, beta, mean, var = model.graph.node[0].input
    assert list(mapping) == [mean, var]
    x = (1e4 + rng.standard_normal((8, *shape))).astype(np.float32)
    y, *estimates = run(
        training, {"x": x}, [model.graph.output[0].name, *mapping[mean], *mapping[var]]
    )
    reference = Reference(x, arrays(model)[gamma], (1,), eps or 0.25)
    np.testing.assert_allclose(y, reference.forward(arrays(model)[beta]), 0, 2e-6)
    np.testing.assert_allclose(estimates, [reference.mean.ravel(), reference.var.ravel()], 1e-6)


def test_a_vector_is_a_batch_of_one_channel():
    net = Net()
    training, _ = graph.to_training(net.model(net.plain_norm(net.input("N"), [3], 1)))
    onnx.checker.check_model(training, full_check=True)
    results = run(training, {"x": np.float32([1, 5, 1, 5])})
    assert [result.tolist() for result in results] == [[-2, 4, -2, 4], [3], [4]]


def test_statistics_for_each_element_are_measured_for_each():
    net = Net(7)
    y = net.op("BatchNormalization", net.input("N", 2, 3), *np.ones((4, 2, 3)), spatial=0)
    batch = {"x": (x := rng.standard_normal((16, 2, 3), np.float32))}
    result = graph.recalibrate(net.model(y), [batch])
    np.testing.assert_allclose(statistics(result), [[x.mean(0), x.var(0)]], 0, 1e-6)
    expected = run(graph.to_training(net.model(y))[0], batch)[0]
    np.testing.assert_allclose(run(result, batch)[0], expected, 0, 1e-5)


def test_float16_models_give_float32_statistics():
    training, mapping = graph.to_training(one_norm(2, dtype=np.float16))
    x = np.array([[300, 0], [-300, 2]], np.float16)
    y, mean, var = run(training, {"x": x})
    assert (y.dtype, mean.tolist(), var.tolist()) == (np.float16, [0, 1], [90000, 1])
    assert len(mapping) == 2


def twins():
    """One norm that is applied to two inputs."""
    net = Net()
    first = net.norm(net.input("N", 2), 2)
    second = net.op("BatchNormalization", net.input("M", 2, name="z"), *net.nodes[0].input[1:])
    return net.model(first, second)


def test_a_shared_statistic_maps_to_an_output_for_each_use():
    assert [len(outputs) for outputs in graph.to_training(twins())[1].values()] == [2, 2]


def test_a_norm_that_cannot_be_reached_is_not_silently_left():
    model = one_norm(2)
    model.functions.add(name="f", domain="local").node.append(model.graph.node[0])
    with pytest.raises(FoldError, match="inside a function"):
        graph.to_training(model)


def test_an_unknown_element_type_is_refused():
    model = one_norm(2)
    model.graph.input[0].type.tensor_type.elem_type = 127
    with pytest.raises(FoldError, match="no tensor of a known type"):
        graph.to_training(model)


def test_a_negative_eps_is_refused():
    with pytest.raises(FoldError, match="eps must be"):
        graph.to_training(one_norm(2), eps=-1)


def test_recalibration_recovers_the_statistics_of_shifted_data_from_uneven_batches():
    model = one_norm(3, 4)
    x = np.sort(1000 + 5 * rng.standard_normal((100, 3, 4)), axis=0).astype(np.float32)
    result = graph.recalibrate(model, ({"x": part} for part in np.split(x, [1, 1, 30])))

    onnx.checker.check_model(result, full_check=True)
    assert result.graph.node == model.graph.node
    ((mean, var),) = statistics(result)
    np.testing.assert_allclose(mean, x.mean((0, 2), float), 1e-7)
    np.testing.assert_allclose(var, x.var((0, 2), float), 1e-5)


def test_a_deep_model_recalibrated_on_one_batch_equals_its_training_graph_there():
    net = Net()
    x = net.op("Relu", net.norm(net.conv(net.input("N", 2, 4, 4), 2, 3), 3))
    model = net.model(net.norm(net.conv(x, 3, 2, (2, 2)), 2))
    batch = {"x": (3 + 2 * rng.standard_normal((16, 2, 4, 4))).astype(np.float32)}
    result = graph.recalibrate(model, [batch])
    assert ops(result) == ops(model)
    expected = run(graph.to_training(model)[0], batch)[0]
    np.testing.assert_allclose(run(result, batch)[0], expected, 0, 1e-5)


def test_a_norm_that_is_used_twice_pools_both_uses():
    result = graph.recalibrate(twins(), [{"x": np.zeros((1, 2)), "z": np.full((3, 2), 4.0)}])
    np.testing.assert_array_equal(statistics(result), [[[3, 3], [3, 3]]] * 2)


def test_a_statistic_that_doubles_as_another_array_gets_its_own():
    net = Net()
    ones, zeros = net.constant([1, 1]), net.constant([0, 0])
    model = net.model(net.op("BatchNormalization", net.input("N", 2), ones, zeros, zeros, ones))
    result = graph.recalibrate(model, [{"x": [[1.0, 0.0], [5.0, 6.0]]}])
    np.testing.assert_array_equal(statistics(result), [[[3, 3], [4, 9]]])
    assert (arrays(result)[ones].tolist(), arrays(result)[zeros].tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no data"),
        ([{"x": np.zeros((1, 2))}], "sees one value in each channel"),
        (
            [{"image": np.zeros((2, 2))}],
            r"batch 1 has \['image'\], but the model's inputs are \['x'\]",
        ),
        ([{"x": np.zeros((2, 2), np.uint8)}], "'x' is uint8 in batch 1, and must be float32"),
        ([{"x": np.zeros((2, 5))}], "onnxruntime cannot run"),
        ([{"x": np.zeros((2, 2))}, {"x": np.full((2, 2), np.inf)}], "batch 2 gives .* not finite"),
    ],
)
def test_bad_data_is_refused(batches, message):
    with pytest.raises(FoldError, match=message):
        graph.recalibrate(one_norm(2), batches)


@pytest.mark.parametrize("batch", ["N", 1, 7])
def test_deep_statistics_are_those_of_all_the_data_in_any_order_and_batches(batch):
    net = Net()
    x = net.input(batch, 3)
    weight = rng.standard_normal((3, 3))
    y = net.op("MatMul", net.op("Relu", net.plain_norm(x, [2, -1, 1], 0.5)), weight)
    model = net.model(net.norm(net.op("Add", y, net.plain_norm(x, [1, 1, 1])), 3))
    data = np.concatenate([rng.normal(-3, 1, (20, 3)), rng.normal(3, 1, (20, 3))])  # by class

    def batches():  # in one buffer, as loaders may
        buffer = np.empty((10, 3), np.float32)
        for buffer[:] in np.split(data, 4):
            yield {"x": buffer}

    h = (data - data.mean(0)) / data.std(0)
    z = (h * [2, -1, 1] + 0.5).clip(0) @ weight + h
    expected = [[values.mean(0), values.var(0)] for values in (data, data, z)]
    np.testing.assert_allclose(
        statistics(graph.recalibrate(model, batches())), expected, 1e-5, 1e-6
    )
