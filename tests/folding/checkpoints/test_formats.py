import argparse
import io
import json
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_array_equal

from numbn import fold
from numbn._folding.checkpoints import read_folded
from numbn.fold import FoldError

from .models import DATA, SUFFIXES, plan, randomized, save, state

PLAN = plan("conv:bn")


def arrays_of(dtype=np.float32):
    return state(dtype, conv=(4, 3, 3, 3), bn=4) | {"steps": np.array(7), "mask": np.array([True])}


def folded(source, the_plan=PLAN, **options):
    output = source.with_name(f"folded{source.suffix}")
    fold.file(source, output, the_plan, **options)
    return output


def refused(source, reason):
    with pytest.raises(FoldError, match=reason):
        folded(source)
    assert not list(source.parent.glob("folded*"))


@pytest.mark.parametrize("keep_norms", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_folds_as_its_arrays_do_and_records_it(suffix, dtype, keep_norms, tmp_path):
    source = save(tmp_path / f"model{suffix}", arrays_of(dtype))
    if (suffix, dtype) == (".npz", ml_dtypes.bfloat16):  # NumPy stores it as untyped bytes
        refused(source, "weight is void16")
        return
    before = source.read_bytes()
    output = folded(source, keep_norms=keep_norms)

    arrays, record = read_folded(output)
    expected, report = fold.weights(arrays_of(dtype), PLAN, keep_norms=keep_norms)
    assert (arrays.keys(), record) == (expected.keys(), report)
    for key in expected:
        assert_array_equal(arrays[key], expected[key], strict=True)
    assert source.read_bytes() == before
    assert output.stat().st_mode == save(tmp_path / "usual.npz", {}).stat().st_mode
    with pytest.raises(FoldError, match="folded already"):
        fold.file(output, None, PLAN)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_folded_by_version_1_still_opens(suffix):
    pytest.importorskip({".h5": "h5py", ".pt": "torch"}.get(suffix, "numpy"))
    arrays, record = read_folded(DATA / f"folded_v1{suffix}")
    assert {key: a.tolist() for key, a in arrays.items()} == {
        "fc.weight": [[1.5]],
        "fc.bias": [-0.5],
    }
    assert record.kept == {}
    (pair,) = record.folded
    assert (pair.layer, pair.norm, pair.bias_added, pair.norm_removed) == ("fc", "bn", True, True)


@pytest.mark.parametrize(
    ("record", "reason"), [('{"version": 2}', "newer numbn"), ("[", "damaged")]
)
def test_a_record_that_cannot_be_read_is_refused(record, reason, tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "model.safetensors", {"numbn": record})
    with pytest.raises(FoldError, match=reason):
        read_folded(tmp_path / "model.safetensors")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_empty_or_foreign_file_is_refused(suffix, tmp_path):
    source = save(tmp_path / f"model{suffix}", arrays_of())
    whole = source.read_bytes()
    foreign = DATA / ("nnabla_model.h5" if suffix == ".npz" else "chainer_model.npz")
    for content in (
        whole[:5],
        whole[: len(whole) // 2],
        whole[:-30],
        foreign.read_bytes(),
        b"<html>",
    ):
        source.write_bytes(content)
        refused(source, "truncated, damaged or not in the")
    source.write_bytes(b"")
    refused(source, "is empty")


def test_a_shard_an_unknown_suffix_and_a_change_of_format_are_refused(tmp_path):
    refused(save(tmp_path / "model-00001-of-00002.safetensors", arrays_of()), "merge the shards")
    refused(tmp_path / "model.txt", "unknown format")
    with pytest.raises(FoldError, match="keeps the input's format"):
        fold.file(save(tmp_path / "model.npz", arrays_of()), tmp_path / "out.safetensors", PLAN)


class TestSafetensors:
    def test_metadata_and_float8_come_through(self, tmp_path):
        extra = {"table": np.array([[1, 2]], ml_dtypes.float8_e4m3fn)}
        source = tmp_path / "model.safetensors"
        safetensors.numpy.save_file(arrays_of() | extra, source, {"format": "pt"})
        output = folded(source)
        with safetensors.safe_open(output, "numpy") as file:
            assert file.metadata()["format"] == "pt"
        before, after = (dict(safetensors.deserialize(p.read_bytes())) for p in (source, output))
        assert after["table"] == before["table"]

    def test_every_type_is_read_as_the_library_wrote_it(self, tmp_path):
        names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 complex64 float16 float64"
        arrays = {name: np.arange(3).astype(name) for name in names.split()}
        arrays |= {"empty": np.ones((0, 2)), "bfloat16": np.arange(3).astype(ml_dtypes.bfloat16)}
        found, _ = read_folded(save(tmp_path / "model.safetensors", arrays))
        for key, array in arrays.items():
            assert_array_equal(found[key], array, strict=True)

    def test_a_tie_that_the_metadata_records_is_seen(self, tmp_path):
        source = tmp_path / "model.safetensors"
        safetensors.numpy.save_file(arrays_of(), source, {"twin.weight": "conv.weight"})
        refused(source, "tied to 'twin.weight'")
        safetensors.numpy.save_file(arrays_of(), source, {"twin": "mask"})
        assert "twin" not in safetensors.numpy.load_file(folded(source))

    def test_a_header_that_declares_a_terabyte_is_refused(self, tmp_path):
        header = json.dumps({"a": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}})
        (tmp_path / "model.safetensors").write_bytes(
            struct.pack("<Q", len(header)) + header.encode()
        )
        refused(tmp_path / "model.safetensors", "truncated")


class TestNpz:
    def test_compression_comments_and_other_members_come_through(self, tmp_path):
        np.savez_compressed(tmp_path / "model.npz", **arrays_of(), classes=["cat", "dog"])
        with zipfile.ZipFile(tmp_path / "model.npz", "a") as archive:
            archive.writestr("LICENSE", "text")
            archive.comment = b"mine"
        output = folded(tmp_path / "model.npz")
        with np.load(output) as file:
            assert (file["classes"].tolist(), file["LICENSE"]) == (["cat", "dog"], b"text")
            assert file.zip.comment == b"mine"
            assert file.zip.infolist()[0].compress_type == zipfile.ZIP_DEFLATED

    def test_a_record_may_be_longer_than_a_comment(self, tmp_path):
        sizes = {"conv": (2, 2, 1), "bn": 2}
        modules = {f"{'x' * 5000}{n}.{name}": sizes[name] for n in range(10) for name in sizes}
        output = folded(save(tmp_path / "model.npz", state(**modules)), plan("*conv:*bn"))
        assert len(read_folded(output)[1].folded) == 10

    def test_damage_in_an_array_that_is_only_copied_is_found(self, tmp_path):
        source = save(tmp_path / "model.npz", arrays_of() | {"table": np.full(9000, 7, "u1")})
        source.write_bytes(source.read_bytes().replace(b"\7" * 9000, b"\6" * 9000))
        refused(source, "model.npz: it is truncated, damaged")

    def test_pickles_are_refused(self, tmp_path):
        refused(save(tmp_path / "model.npz", arrays_of() | {"config": np.array({})}), "pickled")

    def test_a_header_that_declares_a_terabyte_is_refused(self, tmp_path):
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "u1", "fortran_order": False, "shape": (2**40,)}
        )
        with zipfile.ZipFile(tmp_path / "model.npz", "w") as archive:
            archive.writestr("a.npy", header.getvalue())
        refused(tmp_path / "model.npz", "declares 1,024.0 GiB of data, over the limit")


class TestHdf5:
    @pytest.fixture
    def h5py(self):
        return pytest.importorskip("h5py")

    @pytest.fixture
    def source(self, tmp_path):
        return save(tmp_path / "model.h5", arrays_of())

    def test_attributes_text_and_filters_come_through(self, h5py, source):
        with h5py.File(source, "r+") as file:
            file.attrs["author"] = "me"
            file["conv.weight"].attrs["unit"] = 3
            file["empty/readme"] = "text"
            file.create_dataset("table", data=np.arange(9), compression="gzip")
        with h5py.File(folded(source)) as file:
            assert (file.attrs["author"], file["conv.weight"].attrs["unit"]) == ("me", 3)
            assert (file["empty/readme"][()], file["table"].compression) == (b"text", "gzip")

    @pytest.mark.parametrize("storage", ["scaleoffset", "short mantissa", "gzip"])
    def test_no_filter_or_type_rounds_the_new_weight(self, h5py, source, storage):
        short = h5py.h5t.IEEE_F32LE.copy()
        short.set_fields(31, 23, 8, 15, 8)
        options = {
            "scaleoffset": {"scaleoffset": 2},
            "short mantissa": {"dtype": h5py.Datatype(short)},
            "gzip": {"compression": "gzip", "shuffle": True},
        }
        with h5py.File(source, "r+") as file:
            del file["conv.weight"]
            file.create_dataset("conv.weight", data=arrays_of()["conv.weight"], **options[storage])
            file["conv.weight"].attrs["unit"] = 3
        expected = fold.weights(read_folded(source)[0], PLAN)[0]
        with h5py.File(folded(source)) as file:
            assert_array_equal(file["conv.weight"], expected["conv.weight"], strict=True)
            assert file["conv.weight"].attrs["unit"] == 3
            assert file["conv.weight"].compression == options[storage].get("compression")

    def test_groups_past_the_limit_of_depth_are_refused(self, h5py, source):
        with h5py.File(source, "r+") as file:
            file.create_group("a/" * 64)
        assert fold.file(source, None, plan("conv:bn")).folded
        with h5py.File(source, "r+") as file:
            file.create_group("a/" * 65)
        with pytest.raises(FoldError, match="deeper than the limit of 64"):
            fold.file(source, None, plan("conv:bn"))

    @pytest.mark.parametrize("link", ["hard", "soft", "group"])
    def test_links_are_ties(self, h5py, source, link):
        with h5py.File(source, "r+") as file:
            targets = {"hard": file["conv.weight"], "soft": h5py.SoftLink("/conv.weight")}
            file["twin"] = targets.get(link, file["/"])
        refused(source, "is tied to")

    @pytest.mark.parametrize("way", ["link", "storage", "virtual"])
    def test_no_other_file_is_read(self, h5py, source, way):
        other = str(save(source.with_name("other.h5"), {"data": np.zeros(2)}))
        with h5py.File(source, "r+") as file:
            if way == "link":
                file["a"] = h5py.ExternalLink(other, "data")
            elif way == "storage":
                file.create_dataset("a", (2,), "u1", external=[(other, 0, 2)])
            else:
                layout = h5py.VirtualLayout((2,), float)
                layout[:] = h5py.VirtualSource(other, "data", (2,))
                file.create_virtual_dataset("a", layout)
        refused(source, "another file")

    def test_a_dataset_that_declares_a_terabyte_is_refused(self, h5py, source):
        with h5py.File(source, "r+") as file:
            file.create_dataset("a", (2**40,), "u1", chunks=True)
        refused(source, "over the limit")

    def test_the_layout_of_keras_2_is_named(self, h5py, source):
        with h5py.File(source, "r+") as file:
            file.attrs["layer_names"] = ["conv"]
        refused(source, "Keras 2")
        with h5py.File(source, "r+") as file:
            file.attrs["model_config"] = "{}"
        refused(source, "whole Keras model")


class TestPyTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.fixture
    def model(self, torch):
        return randomized(
            torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False), torch.nn.BatchNorm1d(4))
        )

    @pytest.mark.parametrize("as_zip", [True, False])
    def test_a_nested_checkpoint_keeps_its_shape_and_loads_strictly(
        self, torch, model, as_zip, tmp_path
    ):
        wrapped = torch.nn.ModuleDict({"module": model})
        rest = {
            "epoch": 3,
            "optimizer": {"state": {0: {"step": torch.tensor(1.0)}}},
            "sizes": [1, 2],
        }
        source = tmp_path / "model.pth"
        torch.save(
            {"state_dict": wrapped.state_dict()} | rest,
            source,
            _use_new_zipfile_serialization=as_zip,
        )
        x = torch.eye(3).double()
        expected = model(x)

        checkpoint = torch.load(folded(source, plan("0:1"), keep_norms=False))
        model[0], model[1] = torch.nn.Linear(3, 4).double(), torch.nn.Identity()
        assert checkpoint["state_dict"]._metadata["module.1"] == {"version": 2}
        wrapped.load_state_dict(checkpoint.pop("state_dict"))
        torch.testing.assert_close(model(x), expected)
        assert checkpoint == rest

    def test_parameters_stay_parameters_and_odd_tensors_come_through(self, torch, model, tmp_path):
        odd = {"sparse": torch.eye(2).to_sparse(), "float8": torch.ones(2).to(torch.float8_e5m2)}
        torch.save(model.state_dict(keep_vars=True) | odd, tmp_path / "model.pt")
        result = torch.load(folded(tmp_path / "model.pt", plan("0:1"), keep_norms=False))
        assert isinstance(result["0.bias"], torch.nn.Parameter)
        assert (result["sparse"].is_sparse, result["float8"].dtype) == (True, torch.float8_e5m2)

    def test_shared_storage_is_a_tie(self, torch, tmp_path):
        tensors = torch.load(save(tmp_path / "model.pt", arrays_of()))
        torch.save(
            tensors | {"twin": tensors["conv.weight"].transpose(0, 1)}, tmp_path / "model.pt"
        )
        refused(tmp_path / "model.pt", "tied to 'twin'")

    @pytest.mark.parametrize(
        ("protocol", "as_zip", "named"), [(4, True, "4"), (5, False, "5"), (0, True, "0 or 1")]
    )
    def test_an_unsafe_protocol_is_named(self, torch, protocol, as_zip, named, tmp_path):
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": as_zip}
        torch.save({"a": torch.ones(1)}, tmp_path / "model.pt", **options)
        refused(tmp_path / "model.pt", f"pickle protocol {named},")

    def test_a_checkpoint_that_was_zipped_again_is_read_right(self, torch, tmp_path):
        with (
            zipfile.ZipFile(save(tmp_path / "plain.pt", arrays_of())) as plain,
            zipfile.ZipFile(tmp_path / "model.pt", "w", zipfile.ZIP_DEFLATED) as packed,
        ):
            for name in plain.namelist():
                packed.writestr(name, plain.read(name))
        np.testing.assert_equal(read_folded(tmp_path / "model.pt")[0], arrays_of())

    def test_no_code_is_run(self, torch, tmp_path):
        class MakesAFile:
            def __reduce__(self):
                return open, (str(tmp_path / "made"), "w")

        torch.save({"a": MakesAFile()}, tmp_path / "model.pt")
        refused(tmp_path / "model.pt", "could run code")
        assert not (tmp_path / "made").exists()

    def test_what_is_no_state_dict_is_named(self, torch, model, tmp_path):
        endless = {}
        endless["again"] = endless
        contents = {
            "pickled torch.nn.modules.container.Sequential": model,
            "pickled argparse.Namespace": {"args": argparse.Namespace()},
            "holds a Tensor": torch.ones(1),
            "nested deeper": endless,
            "over the limit": {"a": torch.ones(1).expand(2**40)},
        }
        for reason, content in contents.items():
            torch.save(content, tmp_path / "model.pt")
            refused(tmp_path / "model.pt", reason)
