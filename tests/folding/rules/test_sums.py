"""The rules on the neutral view itself, with no format."""

import cProfile
import pstats

import numpy as np
import pytest

from numbn._folding.algebra import Layout, ScaleShift
from numbn._folding.rules import (
    Graph,
    Layer,
    Node,
    Reading,
    Resample,
    Scaling,
    Sum,
    apply_rules,
)

FLOAT = np.dtype(float)
NORM = Scaling(ScaleShift([2, 3], [4, 6]), -1, FLOAT)
PAD = Resample((-2,), zeros=True)


def dense(bias=None):
    return Layer(np.eye(2), bias and np.array(bias, float), Layout("affine", "io"), FLOAT, -1, -1)


def fold(**steps):
    """Each step is a role and the steps that it reads. The last is the norm."""
    nodes = [Node(name, "Op", role, reads, [name]) for name, (role, *reads) in steps.items()]
    nodes[-1].listed_as = "norm"
    graph = Graph(nodes, ["x"])
    graph.values["x"].shape = (None, None, 2)
    graph.keep_output(nodes[-1].name)
    for node in graph:
        graph.classify(node, lambda node: Reading(node.source, node.reads))
    report = apply_rules(graph, partial=False)
    layers = {node.name: node.role for node in graph if isinstance(node.role, Layer)}
    return {name: None if x.bias is None else x.bias.tolist() for name, x in layers.items()}, report


def test_the_shift_goes_to_a_term_that_has_a_bias_and_is_divided_by_its_weight():
    biases, _ = fold(
        a=(dense(), "x"), b=(dense([1, 1]), "x"), sum=(Sum((1, -2)), "a", "b"), norm=(NORM, "sum")
    )
    assert biases == {"a": None, "b": [2 - 2, 3 - 3]}


@pytest.mark.parametrize("second", [Resample((-2,)), PAD])
def test_the_shift_goes_around_zeros_if_there_is_a_way(second):
    terms = {"a": (dense([1, 1]), "x"), "b": (dense(), "x"), "c": (PAD, "a"), "d": (second, "b")}
    biases, report = fold(**terms, sum=(Sum((1, 1)), "c", "d"), norm=(NORM, "sum"))
    if second is PAD:
        assert biases == {"a": [1, 1], "b": None}
        assert "pads with zeros" in report.kept[0].reason
    else:
        assert biases == {"a": [2, 3], "b": [4, 6]}


def test_nested_sums_take_linear_work_and_no_recursion():
    calls = []
    for depth in (110, 1100):
        steps = {"sum0": (dense(), "x")}
        for i in range(depth):
            steps[f"term{i}"] = dense(), "x"
            steps[f"sum{i + 1}"] = Sum((1, 1)), f"sum{i}", f"term{i}"
        with cProfile.Profile() as profile:
            biases, _ = fold(**steps, norm=(NORM, f"sum{depth}"))
        calls.append(pstats.Stats(profile).total_calls)
        assert list(filter(None, biases.values())) == [[4, 6]]
    assert calls[1] <= 10.5 * calls[0]
