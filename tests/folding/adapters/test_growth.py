"""Work grows in step with the graph. Calls are counted here; the benchmarks take the time."""

import cProfile
import inspect
import pstats
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from numbn import graph

from .onnx_models import Net, helper, ops


def blocks(net, x, norm, layer, count):
    for _ in range(count):
        x = net.op("Relu", norm(layer(x)))
    return x


def norms_behind_identities(net, x, norm, layer, count):
    x = layer(x)
    for _ in range(count):
        x = norm(net.op("Identity", x))
    return x


def sums_and_products_before_a_layer(net, x, norm, layer, count):
    for index in range(count):
        x = net.op("Identity", net.op("Add" if index % 2 else "Mul", x, "minus"))
    return layer(x)


def nested_concats(net, x, norm, layer, count):
    y = layer(x)
    for _ in range(count):
        y = norm(net.op("Concat", y, layer(x), axis=0))
    return y


def a_long_computed_constant(net, x, norm, layer, count):
    constant = "minus"
    for _ in range(count):
        constant = net.op("Neg", constant)
    return net.op("Mul", layer(x), constant)


def model_of(pattern, count):
    net = Net()
    ones, weight = net.constant([1, 1]), net.random(2, 2)
    net.op("Neg", 1, outputs=["minus"])
    y = pattern(
        net,
        net.input("N", 2),
        lambda x: net.op("BatchNormalization", x, *[ones] * 4),
        lambda x: net.op("Gemm", x, weight),
        count,
    )
    return net.model(y)


@contextmanager
def at_most_100_more_frames():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.parametrize(
    "pattern",
    [
        blocks,
        norms_behind_identities,
        sums_and_products_before_a_layer,
        nested_concats,
        a_long_computed_constant,
    ],
)
@pytest.mark.parametrize("size", [20, pytest.param(200, marks=pytest.mark.huge)])
def test_ten_times_the_nodes_take_ten_times_the_calls_and_no_recursion(pattern, size):
    graph.fold(model_of(pattern, 1))  # imports
    calls = []
    for count in (size, 10 * size):
        model = model_of(pattern, count)
        with at_most_100_more_frames(), cProfile.Profile() as profile:
            folded, _ = graph.fold(model)
        calls.append(pstats.Stats(profile).total_calls)
        assert not {"BatchNormalization", "Mul", "Add"} & set(ops(folded))
    assert calls[1] <= 10.5 * calls[0]


def scoped_blocks(count):
    """Each block is a call, and a branch with the same inner names as every other."""
    net = Net()
    x, flag = net.input("N", 2), net.constant(True, bool)
    ones, weight = net.constant([1, 1]), net.random(2, 2)

    def block(x):
        norm = helper.make_node("BatchNormalization", ["h", *[ones] * 4], ["y"])
        return [helper.make_node("Gemm", [x, weight], ["h"]), norm]

    for _ in range(count):
        x = net.op("block", x, weight, ones, domain="my")
        branch = helper.make_graph(block(x), "branch", [], [net.info("y", None)])
        x = net.op("If", flag, then_branch=branch, else_branch=branch)
    model = net.model(x)
    inputs, opsets = ["x", weight, ones], model.opset_import
    model.functions.append(helper.make_function("my", "block", inputs, ["y"], block("x"), opsets))
    return model


@pytest.mark.parametrize("size", [5, pytest.param(50, marks=pytest.mark.huge)])
def test_ten_times_the_subgraphs_and_calls_take_ten_times_the_work(size):
    graph.fold(scoped_blocks(1))
    calls = []
    for count in (size, 10 * size):
        model = scoped_blocks(count)
        with cProfile.Profile() as profile:
            _, report = graph.fold(model)
        calls.append(pstats.Stats(profile).total_calls)
        assert (len(report.folded), report.kept) == (3 * count, ())
    assert calls[1] <= 10.5 * calls[0]


def test_folding_a_graph_imports_neither_numba_nor_tensorflow(tmp_path):
    pytest.importorskip("tensorboard")
    script = """
import pathlib, sys
from numbn._folding.adapters.files import fold_file
for path in sys.argv[1:]:
    assert fold_file(pathlib.Path(path), None).report.folded
assert not {"numba", "tensorflow"} & set(sys.modules)
"""
    frozen = Path(__file__).parents[2] / "data" / "keras_frozen.pb"
    (path := tmp_path / "model.onnx").write_bytes(model_of(blocks, 1).SerializeToString())
    subprocess.run([sys.executable, "-c", script, path, frozen], check=True)
