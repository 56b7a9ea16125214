"""`numbn fold` on whole Keras models, with no Keras."""

import cProfile
import json
import pstats
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.keras_files import write_model

from ..folding.adapters import keras_reference as reference
from ..folding.adapters.keras_models import Net
from ..processes import DATA, run_python

h5py = pytest.importorskip("h5py")
RECORDED = DATA / "keras"


@pytest.fixture(params=[".keras", ".h5"])
def suffix(request):
    return request.param


def names(model):
    return [layer["config"]["name"] for layer in reference.leaves(model)]


def classes(model):
    return [layer["class_name"] for layer in reference.leaves(model)][1:]


def dense_and_norm(**norm):
    net = Net()
    x = net.input(3)
    return net.model(x, net.op("ReLU", net.norm(net.linear(x, "Dense", name="dense"), **norm)))


@pytest.fixture
def fold(numbn, suffix):
    """Return the folded model and the reasons by norm, once it computes the same."""

    def fold(model, *options, tree=None):
        source = reference.save(model, Path(f"model{suffix}"), tree=tree)
        status, out, err = numbn("fold", source, f"-o out{suffix} --json", *options)
        assert status == 0, err
        folded, x = reference.load(Path(f"out{suffix}")), np.linspace(-1, 1, 6).reshape(2, 3)
        assert_allclose(reference.run(folded, x), reference.run(model, x), 0, 1e-12)
        return folded, {kept["norm"]: kept["reason"] for kept in json.loads(out)["kept"]}

    return fold


@pytest.fixture
def refusal(numbn):
    """Return the message for a file, which must be one short line. Nothing may be written."""

    def refusal(path, *options):
        status, _, err = numbn("fold", path, f"-o out{path.suffix}", *options)
        assert status == 1
        assert list(Path().iterdir()) == [path]
        assert err.count("\n") == 1
        assert len(err) < 250
        return err

    return refusal


@pytest.mark.parametrize("version", ["keras2", "keras3"])
def test_a_recorded_model_reproduces_its_output(numbn, version, suffix):
    source, output = RECORDED / f"{version}{suffix}", Path(f"out{suffix}")
    report = json.loads(numbn("fold", source, "-o", output, "--json").out)
    assert {entry["norm"]: entry["into"] for entry in report["folded"]} == {
        "first": ["long"],
        "second": ["long"],
        "block/bn": ["block/sep"],
        "pooled": ["dense"],
        "logits": ["dense"],
    }
    assert [entry["norm"] for entry in report["kept"]] == ["kept"]

    before, after, recorded = *map(reference.load, (source, output)), np.load(RECORDED / "io.npz")
    assert_allclose(reference.run(after, recorded["x"])[0], recorded[version], 0, 1e-5)
    assert names(before)[:2] == ["image", "long"]
    assert names(after)[:2] == ["image", "short"]
    assert (names(after)[-1], classes(after)[-1]) == ("logits", "Activation")
    assert b"optimizer" in source.read_bytes()
    assert b"optimizer" not in output.read_bytes()

    again = json.loads(numbn("fold", output, "--dry-run --json").out)
    assert (again["folded"], len(again["kept"])) == ([], 1)


def test_a_file_that_old_keras_named_keras_stays_hdf5(numbn):
    Path("old.keras").write_bytes((RECORDED / "keras2.h5").read_bytes())
    assert numbn("fold old.keras -o out.keras").status == 0
    assert classes(reference.load(Path("out.keras"))).count("BatchNormalization") == 1
    assert h5py.is_hdf5("out.keras")


def test_an_old_sequential_whose_first_layer_is_a_norm_keeps_its_input(numbn):
    net = Net(version=2)
    y = net.linear(norm := net.norm(x := net.input(3), batch_input_shape=[None, 3]), "Dense")
    model = net.sequential(norm, y)
    config = json.loads(reference.config_of(model))
    config["config"] = config["config"]["layers"]  # as up to Keras 2.2
    assert (
        numbn("fold", reference.save(model, Path("old.h5"), json.dumps(config)), "-o out.h5")[0]
        == 0
    )

    tree = reference.read_hdf5("out.h5")
    first, _ = model["config"]["layers"] = json.loads(tree["@model_config"])["config"]
    assert (first["class_name"], first["config"]["batch_input_shape"]) == ("Activation", [None, 3])
    assert_allclose(reference.run(reference.fill(model, tree, False), x.value)[0], y.value)


def test_a_long_list_of_names_is_cut_into_pieces(fold):
    net = Net()
    y = x = net.input(3)
    for number in range(70):
        y = net.op("ReLU", y, name=f"{number:900}")
    assert not fold(net.model(x, net.norm(net.linear(y, "Dense"))))[1]


def test_an_h5_file_takes_a_plan_only_if_it_has_no_model(numbn):
    weights = numbn("fold", DATA / "keras_model.weights.h5", "--dry-run")
    assert (weights.status, "give either --plan or --pair" in weights.err) == (2, True)
    whole = numbn("fold", RECORDED / "keras3.h5", "--dry-run --eps 1e-3")
    assert (whole.status, "--eps is for weights files" in whole.err) == (2, True)


def test_a_named_layer_keeps_its_output(fold):
    _, kept = fold(dense_and_norm(name="bn"), "--outputs dense")
    assert "'dense' is a graph output" in kept["bn"]
    folded, kept = fold(dense_and_norm(name="bn"), "--outputs bn --force")
    assert (classes(folded), names(folded)[2], kept) == (["Dense", "Activation", "ReLU"], "bn", {})


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"lora_rank": 2}, "it has LoRA weights"),
        ({"dtype": "int8_from_float64"}, "it is quantized"),
        ({"standardize": True}, "the setting 'standardize'"),
        ({"activation": "relu"}, "it ends in 'relu'"),
    ],
)
def test_a_layer_that_may_compute_something_else_takes_no_norm(fold, setting, reason):
    model = dense_and_norm(name="bn")
    model["config"]["layers"][1]["config"] |= setting
    assert reason in fold(model)[1]["bn"]


def test_a_users_class_is_not_taken_for_the_one_that_has_its_name(fold):
    model = dense_and_norm(name="bn")
    model["config"]["layers"][1]["module"] = "keras_extras.layers"
    assert "is no layer that can take it" in fold(model)[1]["bn"]


def test_a_fold_must_fit_the_type_that_a_mixed_layer_runs_in(fold):
    model = dense_and_norm(name="bn", gammas=[1e6])
    for layer in model["config"]["layers"][1:]:
        layer["config"]["dtype"] = "mixed_float16"
    assert "not finite in float16" in fold(model)[1]["bn"]


def test_a_norm_takes_in_the_next_only_if_it_has_a_gamma_and_a_beta(fold):
    for scale, left in ((True, 1), (False, 2)):
        net = Net()
        x = net.input(3)
        folded, _ = fold(net.model(x, net.norm(net.norm(x, scale=scale))), "--force")
        assert classes(folded).count("BatchNormalization") == left


def test_layers_in_an_order_that_keras_would_not_give_them_keep_their_places(fold, suffix):
    model = dense_and_norm()
    stray = Net().layer("ReLU", name="stray") | {"inbound_nodes": [[["inputlayer_0", 0, 0, {}]]]}
    model["config"]["layers"].append(stray)
    assert classes(fold(model)[0]) == ["Dense", "Activation", "ReLU"]


def test_a_nested_model_is_reordered_only_in_an_archive(fold, suffix):
    net = Net()
    x, inner = net.input(3), net.input(3)
    long = net.norm(net.norm(net.linear(inner, "Dense", bias=True)))
    short = net.op("ReLU", net.linear(inner, "Dense", bias=True))
    folded, _ = fold(net.model(x, net.call(net.model(inner, net.op("Add", long, short)), x)))
    assert "BatchNormalization" not in classes(folded)
    assert classes(folded).count("Activation") == (2 if suffix == ".h5" else 0)


def test_a_layer_of_two_models_stays(fold):
    net = Net()
    x, inner = net.input(3), net.input(3)
    y = net.linear(x, "Dense")
    nested = net.model(inner, net.norm(net.call(y.layer | {"shared_object_id": 1}, inner)))
    _, kept = fold(net.model(x, net.call(nested, net.norm(y))))
    assert ["belongs to another model too" in reason for reason in kept.values()] == [True] * 2


@pytest.mark.parametrize("suffix", [".h5"])
def test_a_nested_model_whose_weights_have_other_names_stays(fold):
    net = Net()
    x = net.input(3)
    model = net.model(x, net.call(nested := dense_and_norm(), x))
    tree = reference.to_tree(model, archive=False)
    group = tree["model_weights"][nested["name"]]
    group["dense_1"], group["@weight_names"][0] = group.pop("dense"), "dense_1/kernel"
    (reason,) = fold(model, tree=tree)[1].values()
    assert "do not tell which weights are its own" in reason


def test_a_partial_fold_is_refused(refusal):
    assert "Keras has no layer" in refusal(
        reference.save(dense_and_norm(), Path("m.h5")), "--partial"
    )


@pytest.mark.parametrize("part", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_refused(refusal, suffix, part):
    data = (RECORDED / f"keras3{suffix}").read_bytes()
    (path := Path(f"cut{suffix}")).write_bytes(data[: int(part * len(data))])
    assert f"cut{suffix}: it is truncated" in refusal(path)


def test_an_archive_with_a_damaged_weight_is_refused(refusal):
    data = bytearray((RECORDED / "keras3.keras").read_bytes())
    data[-1000] ^= 1
    (path := Path("model.keras")).write_bytes(data)
    assert "Bad CRC-32" in refusal(path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"units": 3', '"units": 4', "'dense' needs an array of shape (3, 4), but has (3, 3)"),
        ('"use_bias": false', '"use_bias": true', "'dense' needs 2 arrays, but has 1"),
        ('"scale": true', '"scale": false', "'bn' needs 3 arrays, but has 4"),
        ("[null, 3]", "[null, 5]", "'dense' needs an array of shape (5, 3), but has (3, 3)"),
        ('"keras_history": ["bn"', '"keras_history": ["gone"', "uses the layer 'gone'"),
        ('"keras_history": ["dense"', '"keras_history": ["bn"', "has a cycle"),
        ('"output_layers"', '"outputs"', "its config is not that of a Keras model"),
        ('"epsilon"', '"momentum"', "BatchNormalization 'bn' is malformed"),
        ('"bn"', f'"{"n" * 1001}"', "longer than the limit of 1000 characters"),
        ("{", "(", "its config is not JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_a_config_that_is_wrong_is_refused(refusal, suffix, old, new, cause):
    model = dense_and_norm(name="bn")
    config = reference.config_of(model).replace(old, new)
    assert cause in refusal(reference.save(model, Path(f"model{suffix}"), config))


def test_the_weights_of_another_model_are_refused(refusal, suffix):
    net = Net()
    x = net.input(3)
    config = reference.config_of(net.model(x, net.linear(x, "Dense", name="dense")))
    path = reference.save(dense_and_norm(), Path(f"model{suffix}"), config)
    assert "its config does not fit its weights" in refusal(path)


def nested(depth):
    layer = '{"class_name": "Sequential", "config": {"name": "s", "layers": ['
    return layer * depth + "]}}" * depth


@pytest.mark.parametrize("depth", [67, 100_000])
def test_a_config_nested_past_the_limit_is_refused(refusal, suffix, depth):
    path = reference.save(dense_and_norm(), Path(f"model{suffix}"), nested(depth))
    assert "its config is nested deeper than the limit of 200 levels" in refusal(path)


def test_sixty_models_may_be_nested(fold):
    net, model = Net(1), dense_and_norm()
    for _ in range(60):
        x = net.input(3)
        model = net.sequential(x, x._replace(layer=model))
    assert "BatchNormalization" not in classes(fold(model)[0])


@pytest.mark.parametrize(
    ("member", "size", "cause"),
    [(2, 3 << 30, "declares 3.0 GiB of data, over the limit"), (1, 1 << 29, "limit of 128 MiB")],
)
def test_an_archive_that_declares_too_much_is_refused(refusal, member, size, cause):
    path = reference.save(dense_and_norm(), Path("model.keras"))
    records = path.read_bytes().split(marker := b"PK\1\2")  # of the archive's directory
    record = records[1 + member]
    records[1 + member] = record[:20] + struct.pack("<I", size) + record[24:]
    path.write_bytes(marker.join(records))
    assert cause in refusal(path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda file: file.create_dataset("x", (1 << 40,), "f4"), "declares 4,096.0 GiB"),
        (lambda file: file.update(x=h5py.ExternalLink("other.h5", "/")), "is a link"),
        (lambda file: file.create_dataset("x", (1,), "f4", external="other"), "another file"),
        (lambda file: file.update(x=file["/"]), "they are one group"),
        (lambda file: file.create_group("x/" * 300), "nested deeper than the limit"),
        (lambda file: file.attrs.update(keras_version="1.2.2"), "it is from Keras 1"),
    ],
)
def test_hdf5_that_keras_would_not_write_is_refused(refusal, edit, cause):
    with h5py.File(path := reference.save(dense_and_norm(), Path("model.h5")), "r+") as file:
        edit(file)
    assert cause in refusal(path)


def test_an_archive_of_something_else_is_refused(refusal):
    with zipfile.ZipFile(path := Path("model.keras"), "w") as archive:
        archive.writestr("config.json", "{}")
    assert "the archive has no model.weights.h5" in refusal(path)


def test_ten_times_the_layers_take_ten_times_the_calls(numbn, suffix):
    calls = []
    for blocks in (1, 4, 40):  # the first is for imports
        path = write_model(Path(f"model{suffix}"), blocks)
        with cProfile.Profile() as profile:
            out = numbn("fold", path, f"-o out{blocks}{suffix}").out
        assert out.startswith(f"Folded {blocks} norm")
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] <= 10.5 * calls[1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("blocks", "width"), [(1, 3000), (36, 500)])
def test_a_fold_peaks_below_three_times_the_file_and_needs_no_keras(
    tmp_path, suffix, blocks, width
):
    path = write_model(tmp_path / f"model{suffix}", blocks, width)
    out = run_python(f"""
        import re, sys, h5py
        from pathlib import Path
        from numbn._cli import main

        def peak():
            status = Path("/proc/self/status").read_text()
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])

        before = peak()
        assert main(["fold", {str(path)!r}, "-o", {str(path.with_stem("out"))!r}]) == 0
        assert not {{"keras", "numba", "tensorflow"}} & set(sys.modules)
        print(peak() - before)
    """)
    assert int(out.split()[-1]) < 3 * path.stat().st_size
