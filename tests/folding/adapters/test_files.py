"""Graphs on disk: external data, verification, and files that are damaged."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from numbn import graph
from numbn._folding.adapters import files as _files
from numbn._folding.adapters.api import fold_with
from numbn._folding.adapters.files import fold_file
from numbn.fold import FoldError

from ...cli.stopping import stopped_at_each_step
from ...processes import run_python
from .onnx_models import Net, helper, onnx, ops, random_inputs, run


def conv_and_norm():
    net = Net()
    return net.model(net.norm(net.conv(net.input("N", 8, "H", "W"), 8, 8, (3, 3)), 8))


@pytest.fixture
def source(tmp_path):
    """A model whose weight is in `weights.bin`, and an empty folder `out` beside its own."""
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    path = tmp_path / "in" / "model.onnx"
    onnx.save(conv_and_norm(), path, save_as_external_data=True, location="weights.bin")
    return path


@pytest.fixture
def output(source):
    return source.parents[1] / "out" / "folded.onnx"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_external_data_stays_external_and_travels_with_the_output(source, output):
    outcome = fold_file(source, output, verify=True)
    assert 0 < outcome.difference < 1e-4
    assert names_in(output.parent) == ["folded.onnx", "folded.onnx.data"]
    onnx.checker.check_model(output, full_check=True)
    inputs = random_inputs(conv_and_norm())
    np.testing.assert_allclose(run(output, inputs), run(source, inputs), 0, 1e-4)


def test_an_existing_data_file_is_overwritten_only_by_force(source, output):
    (data := output.with_name("folded.onnx.data")).write_text("precious")
    with pytest.raises(FileExistsError):
        fold_file(source, output)
    assert (names_in(output.parent), data.read_text()) == ([data.name], "precious")
    fold_file(source, output, force=True)
    assert ops(onnx.load(output)) == ["Conv"]


def test_the_inputs_data_file_is_never_overwritten(source):
    with pytest.raises(FileExistsError, match="also an input"):
        fold_file(source, source.with_name("weights.bin"), force=True)


def test_a_kill_at_any_step_of_an_overwrite_leaves_the_old_model_or_the_new(source):
    fold_file(source, source.with_name("out.onnx"))
    net = Net(seed=1)  # with data of the same size, which the old graph would load
    new = net.model(net.norm(net.conv(net.input("N", 8, "H", "W"), 8, 8, (3, 3)), 8))
    inputs = random_inputs(new)
    answers = {"old": run(source, inputs), "new": run(new, inputs)}
    onnx.save(new, source.with_name("new.onnx"), save_as_external_data=True)

    code = "main(['fold', 'new.onnx', '-o', 'out.onnx', '--force'])"
    imports, found = "import numbn._folding.adapters.onnx", []
    for folder in stopped_at_each_step(source.parent, code, signal.SIGKILL, imports):
        result = run(folder / "out.onnx", inputs)
        (name,) = (name for name in answers if np.allclose(result, answers[name], 0, 1e-3))
        found.append(name)
    assert found == sorted(found, reverse=True)
    assert (found[0], found[-1]) == ("old", "new")
    assert set(names_in(folder)) - set(names_in(source.parent)) == set()


def test_a_sparse_initializers_external_data_comes_along(source, output):
    net = Net()
    net.op("Add", net.norm(net.op("Gemm", net.input("N", 2), net.random(2, 400)), 400), "sparse")
    model = net.model("add0")
    values = onnx.numpy_helper.from_array(np.arange(400, dtype=np.float32), "sparse")
    indices = onnx.numpy_helper.from_array(np.arange(400))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 400]))
    expected = run(model, inputs := random_inputs(model))

    values = model.graph.sparse_initializer[0].values
    source.with_name("sparse.bin").write_bytes(values.raw_data)
    onnx.external_data_helper.set_external_data(values, "sparse.bin")
    values.ClearField("raw_data")
    source.write_bytes(model.SerializeToString())
    fold_file(source, output)
    np.testing.assert_allclose(run(output, inputs), expected, 0, 1e-3)


@pytest.mark.parametrize("external", [False, True])
def test_a_file_holds_what_folding_in_memory_gives_wherever_its_weights_are(
    source, output, external
):
    net = Net()
    x = net.op("Gemm", net.input("N", 20), net.op("Constant", value=large_tensor(np.float32)))
    x = net.op("MatMul", net.op("Relu", x), net.op("Cast", "integers", to=1))
    net.initializers.append(large_tensor(np.int8, "integers"))
    inner = Net()
    inner.op("Constant", value=large_tensor(np.float32), outputs=["w"])
    y = inner.op("Mul", inner.op("MatMul", x, "w", outputs=["h"]), inner.random(20))
    branch = helper.make_graph(inner.nodes, "b", [], [net.info(y, None)], inner.initializers)
    branch.initializer[0].name = branch.node[-1].input[1] = "factors"
    flag = net.constant(True, bool)
    model = net.model(net.op("If", flag, then_branch=branch, else_branch=branch))
    expected, report = graph.fold(model)
    assert len(report.folded) == 2

    onnx.save(model, source, save_as_external_data=external, convert_attribute=True)
    fold_file(source, output, verify=True)
    assert output.with_name("folded.onnx.data").exists() == external
    assert onnx.printer.to_text(onnx.load(output)) == onnx.printer.to_text(expected)
    assert external or onnx.load(output) == expected


def large_tensor(dtype, name=""):
    return onnx.numpy_helper.from_array((np.arange(400) % 7).astype(dtype).reshape(20, 20), name)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("layers", "external"),
    [
        (1, False),
        pytest.param(1, True, marks=pytest.mark.huge),
        pytest.param(16, False, marks=pytest.mark.huge),
        (16, True),
    ],
)
def test_folding_takes_less_than_three_times_the_models_size(source, output, layers, external):
    net, width = Net(), int((8e6 / layers) ** 0.5)
    x = net.input("N", width)
    for _ in range(layers):
        x = net.op("Relu", net.norm(net.op("Gemm", x, net.random(width, width)), width))
    small = source.rename(source.with_name("small.onnx"))
    onnx.save(net.model(x), source, save_as_external_data=external)
    growth = run_python(f"""
        import pathlib, re
        from numbn._cli import main

        def peak_of(path):
            assert main(["fold", path, "-o", {str(output)!r}, "--force", "--strict"]) == 0
            status = pathlib.Path("/proc/self/status").read_text()
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])

        print(-peak_of({str(small)!r}) + peak_of({str(source)!r}))
    """)
    assert int(growth.split()[-1]) < 3 * 32e6


def relocate(source, location):
    model = onnx.load(source, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    source.write_bytes(model.SerializeToString())


def assert_refused(source, output, message, **options):
    with pytest.raises(FoldError, match=message):
        fold_file(source, output, **options)
    assert names_in(output.parent) == []


def test_a_missing_data_file_is_refused(source, output):
    source.with_name("weights.bin").unlink()
    assert_refused(source, output, r"^the external data file 'weights\.bin' is missing$")


def test_a_short_data_file_is_refused(source, output):
    os.truncate(source.with_name("weights.bin"), 100)
    assert_refused(source, output, "cannot be read|malformed")


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_data_outside_the_models_folder_is_refused(source, output, how):
    outside = source.with_name("weights.bin").rename(source.parents[1] / "weights.bin")
    if how == "link":
        source.with_name("weights.bin").symlink_to(outside)
    else:
        relocate(source, "../weights.bin" if how == "relative" else str(outside))
    assert_refused(source, output, "lies outside the model's folder$")


@pytest.mark.parametrize("suffix", [".onnx", ".pb"])
@pytest.mark.parametrize("contents", [b"", b"version https://git-lfs", b"\x0a\xff\xff\x03abc"])
def test_a_file_that_is_no_graph_is_refused(source, output, suffix, contents):
    pytest.importorskip("tensorboard")
    (source := source.with_suffix(suffix)).write_bytes(contents)
    assert_refused(source, output, "corrupt|no nodes")


@pytest.mark.parametrize("suffix", [".onnx", ".pb"])
@pytest.mark.parametrize("trials", [100, pytest.param(2000, marks=pytest.mark.huge)])
def test_damaged_bytes_give_a_result_or_a_refusal_and_never_a_crash(tmp_path, suffix, trials):
    pytest.importorskip("tensorboard")
    if suffix == ".onnx":
        net = Net()
        x = net.op("Clip", net.norm(net.conv(net.input("N", 1, 2, 2), 1, 2, pads=[0] * 4), 2), 0, 6)
        x = net.op("Flatten", net.op("Mul", net.op("Concat", x, axis=1), net.random(2, 1, 1)))
        intact = net.model(net.op("Gemm", x, net.random(8, 1), alpha=2.0)).SerializeToString()
    else:
        intact = (Path(__file__).parents[2] / "data" / "tf_fused_frozen.pb").read_bytes()
    rng = np.random.default_rng(0)
    path, survivors = tmp_path / f"model{suffix}", 0
    for _ in range(trials):
        damaged = bytearray(intact)
        damaged[rng.integers(len(damaged))] = rng.choice([0, 1, 2, 7, 127, 255, rng.integers(256)])
        path.write_bytes(damaged)
        with suppress(FoldError):
            survivors += bool(str(fold_file(path, None, partial=True).report))
    assert 0 < survivors < trials


def test_damaged_samples_are_refused(tmp_path):
    from numbn._folding.adapters.onnx import samples

    np.savez_compressed(path := tmp_path / "data.npz", x=np.arange(1000.0))
    intact = path.read_bytes()
    path.write_bytes(intact[:60] + bytes(20) + intact[80:])
    with pytest.raises(FoldError, match="file of numbers"):
        samples.load(path, conv_and_norm())


def test_verification_writes_nothing_if_the_models_disagree(source, output, monkeypatch):
    def faulty_fold(*arguments):
        folded, report = fold_with(*arguments)
        bias = folded.proto.graph.initializer[-1]
        bias.raw_data = (onnx.numpy_helper.to_array(bias) + np.float32(0.1)).tobytes()
        return folded, report

    monkeypatch.setattr(_files, "fold_with", faulty_fold)
    assert_refused(source, output, r"disagrees .* largest difference is 0\.1 in", verify=True)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_verification_feeds_what_the_first_norm_has_seen(source, output, monkeypatch, dtype):
    net = Net()
    net.input("N", 5, 2)
    net.inputs[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x = net.op("Transpose", net.op("Cast", "x", to=onnx.TensorProto.FLOAT), perm=[0, 2, 1])
    y = net.op("BatchNormalization", x, [1, 1], [0, 0], [100, 200], [4, 4])
    onnx.save(net.model(net.op("Relu", net.op("Conv", y, [[[1], [1]]]))), source)
    assert fold_file(source, None, verify=True).difference < 1e-4

    def faulty_fold(*arguments):  # on standard inputs, the ReLU would hide this
        folded, report = fold_with(*arguments)
        bias = folded.proto.graph.initializer[-1]
        bias.raw_data = (onnx.numpy_helper.to_array(bias) + np.float32(0.5)).tobytes()
        return folded, report

    monkeypatch.setattr(_files, "fold_with", faulty_fold)
    assert_refused(source, output, r"largest difference is 0\.5 in", verify=True)


def test_verification_that_cannot_run_is_no_pass(source, output):
    net = Net()
    onnx.save(net.model(net.op("Mystery", net.input(1), domain="com.example")), source)
    assert_refused(source, output, "onnxruntime cannot run the original model", verify=True)


@pytest.mark.huge
def test_a_model_over_2_gb_folds(source, output):
    net, size = Net(), 14_000
    x = net.input("N", size)
    for _ in range(3):
        x = net.op("Relu", net.norm(net.op("Gemm", x, net.constant([0])), size))
    model = net.model(x)
    model.graph.output[0].CopyFrom(net.info(x, ["N", size]))
    for tensor in model.graph.initializer[::5]:
        weight = (net.rng.random((size, size), np.float32) - 0.5) / 32
        tensor.dims[:], tensor.raw_data = weight.shape, weight.tobytes()
    onnx.save(model, source, save_as_external_data=True, location="large.bin")
    del model, weight

    outcome = fold_file(source, output, verify=True)
    assert (len(outcome.report.folded), outcome.report.kept) == (3, ())
    assert output.with_name("folded.onnx.data").stat().st_size > 2**31
    onnx.checker.check_model(output, full_check=True)
