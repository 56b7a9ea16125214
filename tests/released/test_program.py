"""A program written against the first release. It uses every public name, argument and flag.

A change to what stands here breaks users' programs too.
"""

import io
import json
import subprocess
import sys

import numpy as np
import pytest

import numbn
from numbn import fold, graph

from ..reference import Reference
from . import samples
from .test_stored import assert_all_close


def test_the_functions():
    x, gy, gamma, beta = samples.batch()
    x -= 1e9
    mean, var, out = np.zeros(3), np.ones(3), np.empty_like(x)
    train, fixed = Reference(x, gamma, (1,), 0.5), Reference(x, gamma, (1,), 0.5, beta, var)
    arrays, axis = {"x": x, "gamma": gamma}, {"channel_axis": 1, "eps": 0.5}
    running = {"running_mean": mean, "running_var": var.copy(), "decay": 0.0}
    cotangents = {"ggx": gy**2, "gggamma": beta, "ggbeta": gamma}

    assert numbn.batch_norm(**arrays, beta=beta, **axis, **running, out=out) is out
    assert_all_close([out, mean], [train.forward(beta), x.mean((0, 2))])
    y, stats = numbn.batch_norm_forward(**arrays, beta=beta, **axis, **running, out=out)
    assert isinstance(stats, numbn.Stats)
    assert (y is out, stats.channel_axis, stats.eps) == (True, (1,), 0.5)
    assert_all_close([stats.mean, stats.inv_std], [mean, (stats.var + 0.5) ** -0.5])

    first = numbn.batch_norm_backward(gy=gy, **arrays, stats=stats, out=out)
    assert_all_close([first.x, first.gamma, first.beta], train.backward(gy))
    second = numbn.batch_norm_double_backward(**cotangents, gy=gy, **arrays, stats=stats)
    assert_all_close(second, train.double_backward(gy, *cotangents.values()))

    given = arrays | axis | {"mean": beta, "var": var}
    assert_all_close([numbn.fixed_batch_norm(**given, beta=beta, out=out)], [fixed.forward(beta)])
    assert_all_close(numbn.fixed_batch_norm_backward(gy=gy, **given, out=out), fixed.backward(gy))
    cotangents |= {"ggmean": gamma, "ggvar": beta}
    second = numbn.fixed_batch_norm_double_backward(**cotangents, gy=gy, **given)
    assert_all_close(second, fixed.double_backward(gy, *cotangents.values()))

    both = numbn.moments(x=x[:1], channel_axis=1).merge(other=numbn.moments(x[1:]))
    assert (isinstance(both, numbn.Moments), both.count) == (True, 20)
    assert_all_close([both.mean, both.var], [stats.mean, stats.var])
    assert numbn.__version__


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Gradients", ("x", "gamma", "beta")),
        ("SecondOrderGradients", ("x", "gamma", "gy")),
        ("FixedGradients", ("x", "gamma", "beta", "mean", "var")),
        ("FixedSecondOrderGradients", ("x", "gamma", "mean", "var", "gy")),
    ],
)
def test_results_are_named_tuples(name, fields):
    kind, values = getattr(numbn, name), tuple(range(len(fields)))
    result = kind(**dict(zip(fields, values, strict=True)))
    assert result == values == kind(*values) == kind._make(values)
    assert (result._fields, kind.__match_args__) == (fields, fields)
    assert tuple(result._asdict()) == fields
    assert (type(result._replace(x=7)), result._replace(x=7).x) == (kind, 7)
    assert repr(result).startswith(f"{name}(x=0, gamma=1, ")


def test_the_layer():
    x, gy, gamma, beta = samples.batch()
    options = {"channel_axis": 1, "eps": 0.5, "decay": None, "unbiased": False}
    layer = numbn.BatchNorm(shape=3, scale=True, shift=True, dtype="f8", device="cpu", **options)
    assert {name: getattr(layer, name) for name in options} == options
    layer.gamma[...], layer.beta[...] = gamma, beta
    reference = Reference(x, gamma, (1,), 0.5)
    assert_all_close([layer(x=x)], [reference.forward(beta)])
    assert_all_close(layer.backward(gy=gy), reference.backward(gy))
    second = layer.double_backward(ggx=gy, gggamma=beta, ggbeta=gamma)
    assert_all_close(second, reference.double_backward(gy, gy, beta, gamma))
    assert (layer.shape, layer.batches, layer.train(mode=False).training) == ((3,), 1, False)

    state, stream = layer.state_dict(), io.BytesIO()
    assert set(state) == {"gamma", "beta", "running_mean", "running_var", "batches", "version"}
    layer.save(file=stream)
    layer.reset_running_stats()
    assert not layer.running_mean.any()
    layer.load_state_dict(d=state)
    stream.seek(0)
    np.testing.assert_array_equal(layer.load(file=stream).eval().running_var, state["running_var"])
    assert isinstance(layer.to_scale_shift(), fold.ScaleShift)


def test_folding_arrays():
    norm = fold.ScaleShift.from_batch_norm(gamma=[4.0], beta=[1.0], mean=[0.0], var=[4.0], eps=0)
    norm = norm.then(other=fold.ScaleShift(scale=1, shift=0))
    assert (norm.scale, norm.shift) == (2, 1)
    layout = fold.Layout.of(framework="pytorch", kind="conv", groups=1)
    assert layout == fold.Layout(kind=layout.kind, axes=layout.axes, groups=layout.groups)
    common = {"weight": [[[3.0]]], "norm": norm, "layout": layout}
    geometry = {"padding": "valid", "stride": 1, "dilation": 1, "flatten": None}
    assert fold.into_previous(**common, bias=[1.0]) == (6, 3)
    assert fold.into_next(**common, bias=[1.0], **geometry) == (6, 4)
    assert fold.scale_into_next(**common, activation="relu6", flatten=None) == (6, 0.5, 3)
    assert issubclass(fold.FoldError, ValueError)


def command(folder, line, status=0):
    arguments = [sys.executable, "-m", "numbn", *line.split()]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def test_folding_weights(tmp_path):
    state = samples.state()
    plan = fold.suggest(source=state, eps=1e-5, framework="pytorch", missing=None, trust_names=True)
    folded, report = fold.weights(mapping=state, plan=plan, keep_norms=False)
    assert (list(folded), isinstance(report, fold.Report)) == (["conv.weight", "conv.bias"], True)
    assert (report.framework, report.keep_norms, report.kept) == ("pytorch", False, {})
    pair = {"layer": "conv", "norm": "bn", "kind": "conv", "axes": "oi...", "groups": 1}
    pair |= {"direction": "previous", "eps": 1e-5, "bias_added": True, "norm_removed": True}
    assert {name: getattr(report.folded[0], name) for name in pair} == pair

    np.savez(source := tmp_path / "a.npz", **state)
    options = {"keep_norms": False, "force": True}
    assert fold.file(source=source, output=tmp_path / "b.npz", plan=plan, **options) == report
    settings = "--eps 1e-5 --framework pytorch --missing gamma"
    command(tmp_path, f"plan a.npz {settings} --trust-names --output plan.json --force")
    printed = json.loads(
        command(tmp_path, "fold a.npz --plan plan.json --no-keep-norms --dry-run --json")
    )
    assert (printed["version"], printed["folded"]) == (1, [pair])
    command(tmp_path, f"fold a.npz --pair conv:bn:conv:1 {settings} --keep-norms -o b.npz --force")
    with np.load(tmp_path / "b.npz") as written:
        np.testing.assert_array_equal(written["conv.weight"], folded["conv.weight"])


def test_graphs(tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    model, data = samples.onnx_model(), np.float32([[1, 2], [3, 5], [0, -1], [2, 2]])
    folded, report = graph.fold(model=model, outputs=["r"], partial=True)
    assert [node.op_type for node in folded.graph.node] == ["Gemm", "Relu", "BatchNormalization"]
    assert isinstance(report, graph.Report)
    (went,), (stayed,) = report.folded, report.kept
    assert (went.norm, went.into, went.partial, stayed.norm) == ("n", ("h",), False, "y")
    assert stayed.reason
    assert set(graph.to_training(model=model, eps=1e-3)[1]) == {"mean", "var"}
    assert graph.recalibrate(model=model, batches=[{"x": data}]) != model

    onnx.save(model, tmp_path / "a.onnx")
    np.save(tmp_path / "data.npy", data)
    line = "fold a.onnx -o b.onnx --verify --partial --outputs r --force --json"
    assert len(json.loads(command(tmp_path, line))["folded"]) == 1
    command(tmp_path, "recalibrate a.onnx -o c.onnx --data data.npy --batch-size 2 --force")
    assert onnx.load(tmp_path / "c.onnx") != model
    refusal = command(tmp_path, "fold a.onnx --dry-run --strict", status=1)
    assert refusal.endswith("numbn: --strict: 1 norm could not be folded\n")


def test_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    from . import torch_samples

    ours, x = numbn.torch, torch_samples.input_of("2d")
    options = {"eps": 0.5, "momentum": 0.2, "affine": True, "track_running_stats": True}
    options |= {"num_features": 2, "device": "cpu", "dtype": torch.float32}
    arguments = {"input": x, "running_mean": None, "running_var": None, "weight": None}
    arguments |= {"bias": None, "training": True, "momentum": 0.1, "eps": 0.5}
    expected = torch.nn.functional.batch_norm(**arguments)
    for y in [
        ours.batch_norm(**arguments),
        ours.BatchNorm1d(**options)(input=x.flatten(2)),
        ours.BatchNorm2d(**options)(x),
        ours.BatchNorm3d(**options)(x[..., None]),
        ours.SyncBatchNorm(**options, process_group=None)(x),
    ]:
        torch.testing.assert_close(y.reshape(x.shape), expected)

    model = ours.convert(model=torch_samples.conv_and_norm(), sync=False, process_group=None)
    assert type(model.bn) is torch.nn.BatchNorm2d  # the changelog has the upgrade step
    folded, report = ours.fold(model.eval(), x)
    assert (isinstance(folded, torch.fx.GraphModule), len(report.folded)) == (True, 1)
    torch.testing.assert_close(folded(x), model(x))

    torch.save(model.state_dict(), tmp_path / "a.pt")
    fold.file(tmp_path / "a.pt", tmp_path / "b.pt", samples.PLAN)
    loaded = ours.load_folded(model=torch_samples.conv_and_norm(), path=tmp_path / "b.pt")
    torch.testing.assert_close(loaded(x), model(x))
