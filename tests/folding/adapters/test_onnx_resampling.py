"""Norms beside ONNX's sums, pools, resizes and pads."""

import numpy as np
import pytest

from .onnx_models import Net, assert_folds, assert_stays, checked_fold, ops


def integers(*values):
    return np.array(values, np.int64)


def around(op, inputs, attributes, opset, *, first, positive=False):
    """A norm, the operator and a conv if the norm is `first`, or the other way round."""
    net = Net(opset)
    steps = [lambda x: net.conv(x, 3, 3), lambda x: net.norm(x, 3, positive)]
    settings = [net.constant(values, getattr(values, "dtype", None)) for values in inputs]
    x = steps[first](net.input("N", 3, 5, 5))
    return net.model(steps[not first](net.op(op, x, *settings, **attributes)))


WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2]}
PADS = integers(0, 0, 1, 2, 0, 0, 2, 1)
BOTH_SIDES = pytest.mark.parametrize("first", [False, True])


@BOTH_SIDES
@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "opset"),
    [
        ("AveragePool", [], WINDOW | {"count_include_pad": 1}, 7),
        ("AveragePool", [], WINDOW | {"pads": [1] * 4}, 19),
        ("AveragePool", [], WINDOW | {"ceil_mode": 1}, 19),
        ("AveragePool", [], WINDOW | {"auto_pad": "SAME_LOWER"}, 19),
        ("GlobalAveragePool", [], {}, 17),
        ("ReduceMean", [], {"axes": [2, 3]}, 17),
        ("ReduceMean", [integers(-1)], {}, 18),
        ("Slice", [integers(1), integers(4), integers(2)], {}, 17),
        ("Pad", [], {"pads": PADS, "mode": "reflect"}, 7),
        ("Pad", [PADS], {"mode": "edge"}, 17),
        ("Pad", [-PADS, 5.0], {}, 17),
        ("Pad", [integers(1, 2), "", integers(-1)], {"mode": "wrap"}, 19),
        ("Upsample", [], {"scales": [1.0, 1.0, 2.0, 2.0]}, 7),
        ("Upsample", [[1, 1, 2, 2]], {"mode": "linear"}, 9),
        ("Resize", [[1, 1, 2, 0.5]], {}, 10),
        ("Resize", ["", [1, 1, 1.5, 2]], {"mode": "linear"}, 17),
        ("Resize", ["", [1, 1, 1.5, 2]], {"mode": "cubic"}, 17),
        ("Resize", ["", "", integers(3, 3, 7, 2)], {}, 17),
        (
            "Resize",
            ["", "", integers(3, 2)],
            {"axes": [2, 3], "mode": "linear", "antialias": 1},
            18,
        ),
    ],
)
def test_a_whole_norm_passes_an_average(op, inputs, attributes, opset, first):
    model = around(op, inputs, attributes, opset, first=first)
    assert_folds(model, f"{op} Conv" if first else f"Conv {op}")


@BOTH_SIDES
@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("AveragePool", [], WINDOW | {"pads": [1] * 4, "count_include_pad": 1}),
        ("AveragePool", [], WINDOW | {"auto_pad": "SAME_UPPER", "count_include_pad": 1}),
        ("ReduceSum", [integers(2)], {}),
        ("Pad", [PADS], {}),
        ("Pad", [PADS, 0.0], {}),
    ],
)
def test_a_shift_does_not_pass_zeros(op, inputs, attributes, first):
    assert_stays(around(op, inputs, attributes, 17, first=first), "shift")


@BOTH_SIDES
@pytest.mark.parametrize(
    ("op", "attributes"),
    [("MaxPool", WINDOW | {"pads": [1] * 4}), ("GlobalMaxPool", {}), ("ReduceMax", {"axes": [3]})],
)
def test_only_positive_scales_pass_a_maximum(op, attributes, first):
    assert_stays(around(op, [], attributes, 17, first=first), "negative")
    model = around(op, [], attributes, 17, first=first, positive=True)
    assert_folds(model, f"{op} Conv" if first else f"Conv {op}")


@BOTH_SIDES
@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "reason"),
    [
        ("MaxPool", [], WINDOW | {"pads": [1] * 4, "dilations": [2, 2]}, "nothing but padding"),
        ("Pad", [PADS, 2.0], {}, "other than zero"),
        ("Pad", [integers(0, 1, 0, 0, 0, -1, 0, 0)], {"mode": "edge"}, "channels"),
        ("Slice", [integers(-1), integers(-9), integers(1), integers(-1)], {}, "channels"),
        ("Resize", ["", [1, 1.3, 1, 1]], {}, "channels"),
        (
            "Resize",
            [[0, 0, 0, 0, 1, 1, 2, 2], [1, 1, 1, 1]],
            {"coordinate_transformation_mode": "tf_crop_and_resize"},
            "beyond its input",
        ),
    ],
)
def test_nothing_passes_a_filling_or_a_move_of_channels(op, inputs, attributes, reason, first):
    assert_stays(around(op, inputs, attributes, 17, first=first), reason)


@pytest.mark.parametrize(("op", "terms"), [("Add", 2), ("Sub", 2), ("Sum", 3), ("Mean", 3)])
def test_a_norm_folds_into_every_term_of_a_sum(op, terms):
    net = Net()
    x = net.input("N", 2, 3, 3)
    y = net.norm(net.op(op, *(net.conv(x, 2, 3) for _ in range(terms))), 3)
    assert_folds(net.model(y), "Conv " * terms + op)


def test_a_norm_folds_through_a_mean_that_drops_its_axes():
    net = Net()
    x = net.op("ReduceMean", net.norm(net.input("N", 3, 3, 3), 3), axes=[2, 3], keepdims=0)
    folded, _ = checked_fold(net.model(net.op("Gemm", x, net.random(3, 2))))
    assert ops(folded) == ["ReduceMean", "Gemm"]
