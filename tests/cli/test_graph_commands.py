"""`numbn fold` and `numbn recalibrate` on graphs."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from numbn._cli.terminal import Progress

from ..folding.adapters.onnx_models import Net, onnx, ops

FROZEN = Path(__file__).parents[1] / "data" / "keras_frozen.pb"


def save_model(batch="N"):
    """Of its two norms, the first can move only its scale."""
    net = Net()
    x = net.op("Relu", net.norm(net.input(batch, 2, 3, 3), 2, positive=True, name="bn1"))
    onnx.save(net.model(net.norm(net.conv(x, 2, 2, name="conv"), 2, name="bn2")), "model.onnx")


@pytest.fixture(autouse=True)
def _model(numbn):
    save_model()


def files():
    return sorted(path.name for path in Path().iterdir())


def test_an_onnx_model_needs_no_more_words(numbn):
    status, out, err = numbn("fold model.onnx -o folded.onnx")
    assert (status, err, files()) == (0, "", ["folded.onnx", "model.onnx"])
    assert ops(onnx.load("folded.onnx")) == ["BatchNormalization", "Relu", "Conv"]
    assert "bn2   conv" in out
    assert "bn1   Before it: 'x' is a graph input." in out


def test_strict_writes_nothing_while_a_norm_stays(numbn):
    status, out, err = numbn("fold model.onnx -o folded.onnx --strict")
    assert (status, files()) == (1, ["model.onnx"])
    assert "Kept 1 norm" in out
    assert err == "numbn: --strict: 1 norm could not be folded\n"


def test_partial_and_verify(numbn):
    status, out, _ = numbn("fold model.onnx -o folded.onnx --partial --verify --strict")
    assert status == 0
    assert "the largest difference is" in out
    assert ops(onnx.load("folded.onnx")) == ["Add", "Relu", "Conv"]


def test_initializers_that_are_also_inputs_fold_once_frozen(numbn):
    model = onnx.load("model.onnx")
    model.graph.input.extend(Net().info(t.name, t.dims) for t in model.graph.initializer)
    onnx.save(model, "model.onnx")
    assert "Kept 2 norms" in numbn("fold model.onnx --dry-run").out
    assert "Folded 1 norm" in numbn("fold model.onnx -o f.onnx --freeze-initializers --verify").out
    assert [info.name for info in onnx.load("f.onnx").graph.input] == ["x"]


def test_a_dry_run_can_verify_and_report_for_programs(numbn):
    report = json.loads(numbn("fold model.onnx --dry-run --verify --json").out)
    assert report["folded"] == [{"norm": "bn2", "into": ["conv"], "partial": False}]
    assert [kept["norm"] for kept in report["kept"]] == ["bn1"]
    assert report["largest_difference"] < 1e-5
    assert files() == ["model.onnx"]


def test_a_frozen_graph_keeps_the_outputs_that_are_named(numbn):
    classes = pytest.importorskip("tensorboard.compat.proto.graph_pb2")
    status, out, _ = numbn("fold", FROZEN, "-o folded.pb --outputs Identity,net/dw2/depthwise:0")
    assert status == 0
    assert "Folded 3 norms" in out
    assert "'net/dw2/depthwise' is a graph output" in out
    folded = classes.GraphDef.FromString(Path("folded.pb").read_bytes())
    assert [node.op for node in folded.node].count("Mul") == 3  # x·s, and the two that make s and t


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fold model.onnx -o f.onnx --eps 0", "--eps is for weights files"),
        ("fold model.npz -o f.npz --partial", "--partial is for graphs"),
        ("fold model.pb -o f.pb --verify", "needs an ONNX model"),
        ("fold model.pb -o f.pb --freeze-initializers", "is for ONNX models"),
        ("fold model.onnx -o f.pb", "must end in .onnx"),
        ("recalibrate model.onnx -o f.pb --data x.npy", "must end in .onnx"),
        ("recalibrate model.pb -o f.pb --data x.npy", "needs an .onnx file"),
        ("recalibrate model.onnx --data x.npy", "name the output"),
        ("recalibrate model.onnx -o f.onnx --data x.npy --batch-size 0", "1 or more"),
    ],
)
def test_wrong_usage(numbn, command, message):
    status, _, err = numbn(command)
    assert (status, files()) == (2, ["model.onnx"])
    assert message in err


def test_a_corrupt_model_gets_one_line(numbn):
    Path("model.onnx").write_bytes(Path("model.onnx").read_bytes()[:-30])
    status, _, err = numbn("fold model.onnx -o folded.onnx")
    assert (status, files()) == (1, ["model.onnx"])
    assert err == "numbn: 'model.onnx' is corrupt, or not an ONNX model\n"


def test_a_missing_package_names_its_extra(numbn, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install 'numbn[onnx]'" in numbn("fold model.onnx -o folded.onnx").err


def first_statistics(path):
    model = onnx.load(path)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return [stored[name] for name in model.graph.node[0].input[3:]]


def test_recalibration_reads_several_files_and_shows_progress(numbn, monkeypatch):
    monkeypatch.setattr(Progress, "_SECONDS_BETWEEN_LINES", 0)
    x = np.random.default_rng(0).normal(7, 3, (50, 2, 3, 3))
    np.save("a.npy", x[:33])
    np.savez("b.npz", x=x[33:], labels=np.arange(17))
    status, out, err = numbn("recalibrate model.onnx -o new.onnx --data a.npy b.npz")
    assert (status, out) == (0, "Recalibrated on 50 samples. Wrote new.onnx.\n")
    assert err == "reading a.npy\nreading b.npz\npass 1 of 2\npass 2 of 2\n"
    expected = [x.mean((0, 2, 3)), x.var((0, 2, 3))]
    np.testing.assert_allclose(first_statistics("new.onnx"), expected, 1e-6)


@pytest.mark.parametrize("batch", [1, 4])
def test_recalibration_uses_every_sample_at_a_fixed_batch_size(numbn, batch):
    save_model(batch)
    np.save("x.npy", x := np.random.default_rng(0).normal(7, 3, (10, 2, 3, 3)))
    assert "on 10 samples" in numbn("recalibrate model.onnx -o new.onnx --data x.npy").out
    expected = [x.mean((0, 2, 3)), x.var((0, 2, 3))]
    np.testing.assert_allclose(first_statistics("new.onnx"), expected, 1e-6)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("absent.npy", "absent.npy: No such file"),
        ("text.npy", "is no .npy or .npz file"),
        ("other.npz", "an array named for each input: ['x']"),
        ("last.npy", "onnxruntime cannot run"),
    ],
)
def test_bad_data_is_refused(numbn, data, message):
    Path("text.npy").write_text("1,2,3")
    np.savez("other.npz", images=np.zeros((4, 2, 3, 3)))
    np.save("last.npy", np.zeros((4, 3, 3, 2)))
    status, _, err = numbn("recalibrate model.onnx -o new.onnx --data", data)
    assert status == 1
    assert message in err
    assert "new.onnx" not in files()
