"""A safetensors index with its shards."""

import json
import signal

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from numbn import fold
from numbn._folding.checkpoints import read_folded
from numbn.fold import FoldError

from ...cli.stopping import stopped_at_each_step
from ...torch import architectures
from .models import INDEX, plan, randomized, save, save_shards, state

ARRAYS = state(conv1=(4, 3, 3, 3), bn1=4, conv2=(5, 4, 1, 1), bn2=5, fc=(2, 5))
ARRAYS["conv2.bias"] = np.arange(5, dtype=np.float32)
PLAN = plan("conv1:bn1", "conv2:bn2")


def load(index):
    """Read a sharded model as its usual loaders do, and check its index."""
    contents, arrays = json.loads(index.read_text()), {}
    for name in set(contents["weight_map"].values()):
        shard = safetensors.numpy.load_file(index.with_name(name))
        assert shard.keys() == {k for k, home in contents["weight_map"].items() if home == name}
        arrays |= shard
    assert contents["metadata"]["total_size"] == sum(array.nbytes for array in arrays.values())
    return arrays


def edit_index(index, **homes):
    contents = json.loads(index.read_text())
    contents["weight_map"] |= homes
    index.write_text(json.dumps(contents))


@pytest.fixture
def index(tmp_path):
    return save_shards(tmp_path / "in", ARRAYS, [0] * 3 + [1] * 9)


def refused(index, reason):
    with pytest.raises(FoldError, match=reason):
        fold.file(index, index.with_name("out.json"), PLAN)
    assert not [*index.parent.glob("out*"), *index.parent.glob(".*")]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 3), min_size=len(ARRAYS), max_size=len(ARRAYS)), st.booleans())
def test_it_folds_as_its_arrays_do_however_it_is_cut(tmp_path_factory, homes, keep_norms):
    folder = tmp_path_factory.mktemp("shards")
    report = fold.file(
        save_shards(folder / "in", ARRAYS, homes), folder / INDEX, PLAN, keep_norms=keep_norms
    )
    expected = fold.weights(ARRAYS, PLAN, keep_norms=keep_norms)
    np.testing.assert_equal((load(folder / INDEX), report), expected)
    np.testing.assert_equal(read_folded(folder / INDEX), expected)
    count = len(names := sorted(path.name for path in folder.glob("*.safetensors")))
    assert names == [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]


def test_it_is_planned_as_a_whole_and_folded_once(index, tmp_path):
    assert fold.suggest(index, eps=1e-5) == fold.suggest(ARRAYS, eps=1e-5)
    fold.file(index, tmp_path / INDEX, PLAN)
    refused(tmp_path / INDEX, "folded already")


def test_transformers_loads_what_it_saved(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = architectures.transformers()
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
    model = randomized(transformers.ResNetModel(config))
    model.save_pretrained(tmp_path / "in", max_shard_size=2000)
    config.save_pretrained(tmp_path)
    pairs = plan("*convolution:*normalization")
    assert not fold.file(tmp_path / "in" / INDEX, tmp_path / INDEX, pairs, keep_norms=True).kept

    folded = transformers.ResNetModel.from_pretrained(tmp_path, dtype=torch.float64)
    x = torch.linspace(-1, 1, 768, dtype=torch.float64).view(1, 3, 16, 16)
    torch.testing.assert_close(folded(x).last_hidden_state, model(x).last_hidden_state)
    assert (folded.embedder.embedder.normalization.weight == 1).all()


def test_a_missing_or_damaged_shard_is_named(index):
    shard = index.with_name("part1.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(index, "part1.safetensors: it is truncated")
    shard.unlink()
    refused(index, "the shard 'part1.safetensors' is missing$")


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_a_shard_outside_the_folder_is_refused(index, tmp_path, way):
    outside = save(tmp_path / "other.safetensors", {"other": np.ones(1)})
    index.with_name("link.safetensors").symlink_to(outside)
    names = {"relative": f"../{outside.name}", "absolute": str(outside), "link": "link.safetensors"}
    edit_index(index, other=names[way])
    refused(index, "lies outside the index's folder$")


def test_a_download_cache_of_links_folds(index, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, path in enumerate(sorted(index.parent.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(path.with_name(f"blob{number}")))
    assert len(fold.file(snapshot / INDEX, None, PLAN).folded) == 2


def test_an_index_must_agree_with_its_shards(index):
    edit_index(index, ghost="part0.safetensors")
    refused(index, "'part0.safetensors' lacks 'ghost'")
    save(index.with_name("part0.safetensors"), ARRAYS)
    refused(index, "is in both 'part0.safetensors' and 'part1.safetensors'")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "not in the JSON format"),
        ("[]", "no index of shards"),
        ('{"weight_map": {"a": 1}}', "no index of shards"),
        ('{"weight_map": {"a": "a.bin"}}', "only safetensors fold in shards"),
    ],
)
def test_another_kind_of_json_is_refused(index, text, reason):
    index.write_text(text)
    refused(index, reason)


def test_a_tie_across_shards_is_seen(index):
    extra = {"twin.weight": "conv1.weight"}
    safetensors.numpy.save_file({"a": np.ones(1)}, index.with_name("part2.safetensors"), extra)
    edit_index(index, a="part2.safetensors")
    refused(index, "tied to 'twin.weight'")


def test_one_shard_points_to_its_index(index):
    with pytest.raises(FoldError, match=f"it is a shard.*fold '{INDEX}'"):
        fold.file(index.with_name("part1.safetensors"), None, plan("conv2:bn2"))


def test_no_shard_is_written_over_an_input_or_without_force(index, tmp_path):
    fold.file(index, tmp_path / INDEX, PLAN, keep_norms=True)
    edit = json.loads((tmp_path / INDEX).read_text()) | {"metadata": {}}
    (tmp_path / INDEX).write_text(json.dumps(edit))
    with pytest.raises(FileExistsError, match="inputs are never changed"):
        fold.file(tmp_path / INDEX, tmp_path / "model.json", PLAN, force=True)
    with pytest.raises(FileExistsError, match=r"--force.*model-00001"):
        fold.file(index, tmp_path / "model.json", PLAN)


@pytest.mark.parametrize("stop", ["SIGKILL", pytest.param("SIGTERM", marks=pytest.mark.huge)])
def test_the_command_stopped_at_any_step_leaves_the_old_model_or_the_new(index, stop):
    fold.file(index, index.with_name("out.json"), plan("conv*:bn*", eps=0.5))
    old, new = load(index.with_name("out.json")), fold.weights(ARRAYS, PLAN, keep_norms=True)[0]
    command = f"fold {INDEX} -o out.json --eps 1e-5 --pair conv*:bn* --force".split()
    results = stopped_at_each_step(index.parent, f"main({command})", getattr(signal, stop))

    def as_lists(arrays):
        return {key: array.tolist() for key, array in arrays.items()}

    versions = [as_lists(old), as_lists(new)]
    assert {versions.index(as_lists(load(path / "out.json"))) for path in results} == {0, 1}
    assert {p.name for p in results[-1].iterdir()} == {p.name for p in index.parent.iterdir()}
