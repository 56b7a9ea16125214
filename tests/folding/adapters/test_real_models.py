"""Whole networks, as exporters write them."""

import io
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from numbn import graph

from .onnx_models import checked_fold, onnx, ops, run

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def light_model(name):
    """Load a model that ships with onnx. Its arrays each hold one value, so vary them."""
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    rng = np.random.default_rng(0)
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "ConstantOfShape":
            shape = shapes[node.input[0]]
            if len(shape) == 1:
                values = rng.uniform(0.8, 1.2, shape)
            else:
                values = rng.standard_normal(shape, np.float32) / np.sqrt(shape[1:].prod())
            tensor = onnx.numpy_helper.from_array(values.astype(np.float32))
            node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=tensor))
    return model


@pytest.mark.parametrize(
    ("name", "folded", "kept"),
    [("resnet50", 53, 0), ("inception_v2", 69, 0), ("shufflenet", 49, 0), ("densenet121", 59, 62)],
)
def test_the_light_models_fold(name, folded, kept):
    result, report = graph.fold(onnx.load(LIGHT / f"light_{name}.onnx"))
    onnx.checker.check_model(result, full_check=True)
    assert (len(report.folded), len(report.kept)) == (folded, kept)
    assert ops(result).count("BatchNormalization") == kept
    assert not {"Mul", "Add", "Unsqueeze"} & set(ops(result))


@pytest.mark.parametrize(
    ("name", "partial"),
    [
        pytest.param("resnet50", False, marks=pytest.mark.huge),
        pytest.param("inception_v2", False, marks=pytest.mark.huge),
        ("shufflenet", False),
        pytest.param("densenet121", True, marks=pytest.mark.huge),
    ],
)
def test_the_light_models_keep_their_logits(name, partial):
    model = light_model(name)
    if model.graph.node[-1].op_type == "Softmax":  # which would hide most errors
        model.graph.node[-1].op_type = "Identity"
    folded, _ = graph.fold(model, partial=partial)
    (x,) = {info.name for info in model.graph.input} - {t.name for t in model.graph.initializer}
    inputs = {x: np.random.default_rng(1).standard_normal((1, 3, 224, 224), np.float32)}
    (before,), (after,) = run(model, inputs), run(folded, inputs)
    assert np.isfinite(before).all()
    np.testing.assert_allclose(after, before, 0, 1e-5 * np.abs(before).max())


def test_each_norm_that_stays_in_densenet_has_a_true_reason():
    model = onnx.load(LIGHT / "light_densenet121.onnx")
    nodes = {node.name: node for node in model.graph.node}
    producers = {node.output[0]: node for node in model.graph.node}
    uses = Counter(name for node in model.graph.node for name in node.input)
    readers = {node.input[0]: node for node in model.graph.node}

    for kept in graph.fold(model)[1].kept:
        x = nodes[kept.norm].input[0]
        before, after = kept.reason.split(" After it: ")
        if "more than once" in before:  # the features so far, which an earlier norm reads too
            forked = before.split("'")[1]
            assert forked in (x, *producers[x].input)
            assert uses[forked] > 1
        else:
            assert producers[x].op_type.endswith("Pool")
            assert repr(producers[x].name) in before
        node = nodes[kept.norm]
        while node.op_type != "Relu":
            node = readers[node.output[0]]
        assert repr(node.name) in after


@pytest.mark.network
def test_resnet18_with_real_weights_loses_all_20_norms():
    torch = pytest.importorskip("torch")
    from ...torch.folding.models import trained_resnet_18

    net, _ = trained_resnet_18()
    x = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with io.BytesIO() as stream, warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "do_constant_folding": False}
        torch.onnx.export(net, x, stream, dynamo=False, **options)
        model = onnx.load_from_string(stream.getvalue())
    assert ops(model).count("BatchNormalization") == 20

    folded, report = checked_fold(model, {"x": x.numpy()})
    assert (len(report.folded), report.kept) == (20, ())
    assert "BatchNormalization" not in ops(folded)
    np.testing.assert_allclose(run(folded, {"x": x.numpy()})[0], net(x).detach(), 0, 1e-4)
