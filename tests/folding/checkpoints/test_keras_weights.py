"""Weights that Keras 3 saves, and must find again."""

import numpy as np
import pytest

from numbn import fold
from numbn.fold import FoldError

from .models import plan

keras = pytest.importorskip("keras")
layers = keras.layers
X = np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32)


class MyNorm(layers.BatchNormalization):
    pass


class NormAndActivation(layers.BatchNormalization):
    def __init__(self):
        super().__init__()
        self.activation = layers.ReLU()


class ByAttributes(keras.Model):
    """Keras stores the attributes that sort before "layers" under their own names."""

    def __init__(self, **members):
        super().__init__()
        self.order = " ".join(members)
        for name, member in members.items():
            setattr(self, name, member)

    def call(self, x):
        for name in self.order.split():
            x = getattr(self, name)(x)
        return x


def saved(model, path, **options):
    model(X)
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(0.5, 2, weight.shape) for weight in model.get_weights()])
    model.save_weights(path, **options)
    return path


def assert_loads(model, target, pair, folder, keep_norms=False):
    source, output = saved(model, folder / "in.weights.h5"), folder / "out.weights.h5"
    fold.file(source, output, plan(pair, eps=1e-3), keep_norms=keep_norms)
    target(X)
    target.load_weights(output)
    np.testing.assert_allclose(target.predict_on_batch(X), model.predict_on_batch(X), 1e-5, 1e-5)


def sequence(*members):
    return keras.Sequential([keras.Input((3,)), *members])


def test_no_shard_is_taken_for_a_model(tmp_path):
    model = sequence(layers.Dense(4), layers.BatchNormalization())
    index = saved(model, tmp_path / "m.weights.json", max_shard_size=100 / 2**30)
    first, second = sorted(tmp_path.glob("*.h5"))  # cut between beta and the mean

    def assert_refused(path):
        with pytest.raises(FoldError, match="merge the shards"):
            fold.file(path, None, plan("dense:batch_normalization"))

    for path in (index, first, second):
        assert_refused(path)
    index.unlink()
    assert_refused(first)
    assert_refused(second)
    assert_refused(second.rename(tmp_path / "renamed.weights.h5"))


def test_a_whole_model_may_be_numbered_like_a_shard(tmp_path):
    model = sequence(layers.Dense(4), layers.BatchNormalization())
    saved(model, tmp_path / "only.weights.json", max_shard_size=1)
    saved(model, tmp_path / "epoch_00012.weights.h5")
    for name in ("only_00000.weights.h5", "epoch_00012.weights.h5"):
        assert fold.suggest(tmp_path / name, eps=1e-3)["framework"] == "keras"


def test_a_subclass_of_the_norm_is_renumbered(tmp_path):
    def model(*first):
        return sequence(layers.Dense(4), *first, MyNorm(scale=False, center=False), MyNorm())

    assert_loads(model(MyNorm()), model(), "layers/dense:layers/my_norm", tmp_path)


def test_norms_with_layers_inside_are_not_renumbered(tmp_path):
    model = sequence(layers.Dense(4), NormAndActivation(), NormAndActivation())
    with pytest.raises(FoldError, match=r"have layers inside.*leave out --no-keep-norms"):
        assert_loads(model, None, "layers/dense:layers/norm_and_activation", tmp_path)


def by_attributes(*without):
    names = ["dense", "bn", "bn_1", "dense_1", "norm", "norm_1"]
    return ByAttributes(
        **{
            name: layers.Dense(4) if "dense" in name else layers.BatchNormalization()
            for name in names
            if name not in without
        }
    )


def test_the_gaps_that_attributes_leave_are_kept(tmp_path):
    pair = "dense_1:layers/batch_normalization_2"
    assert_loads(by_attributes(), by_attributes("norm"), pair, tmp_path)


def test_a_folded_attribute_that_may_have_left_a_gap_needs_the_norms_kept(tmp_path):
    with pytest.raises(FoldError, match=r"counted a folded norm.*leave out --no-keep-norms"):
        assert_loads(by_attributes(), None, "dense:bn", tmp_path)
    assert_loads(by_attributes(), by_attributes(), "dense:bn", tmp_path, keep_norms=True)


def test_numbered_attributes_are_not_renumbered(tmp_path):
    model, target = by_attributes("norm", "norm_1"), by_attributes("bn", "norm", "norm_1")
    assert_loads(model, target, "dense:bn", tmp_path)


def test_an_own_name_that_is_another_layers_path_is_explained(tmp_path):
    model = sequence(
        layers.Dense(4, name="first"), layers.Dense(4, name="dense"), layers.BatchNormalization()
    )
    with pytest.raises(FoldError, match="It is the own name of 'layers/dense_1'"):
        assert_loads(model, None, "dense:batch_normalization", tmp_path)


@pytest.mark.parametrize(
    ("members", "pair", "floats", "problem"),
    [
        (("BatchNormalization", "Dense"), {"direction": "next"}, 22, "has no bias"),
        (("Dense", "BatchNormalization"), {}, 19, "has only two arrays"),
    ],
)
def test_a_renamed_first_shard_is_refused(tmp_path, members, pair, floats, problem):
    def model():
        return sequence(*(getattr(layers, name)(*[3] * (name == "Dense")) for name in members))

    saved(model(), tmp_path / "m.weights.json", max_shard_size=4 * floats / 2**30).unlink()
    shard = (tmp_path / "m_00000.weights.h5").rename(tmp_path / "renamed.weights.h5")
    pairs = plan(("layers/dense:layers/batch_normalization", pair))
    with pytest.raises(FoldError, match=f"{problem}, and may be where a renamed shard ends"):
        fold.file(shard, None, pairs)
    assert fold.file(saved(model(), tmp_path / "whole.weights.h5"), None, pairs).folded


def test_a_whole_file_whose_last_layer_has_no_bias_folds_if_the_plan_says_so(tmp_path):
    model = ByAttributes(conv=layers.Dense(4, use_bias=False), bn=layers.BatchNormalization())
    source, expected = saved(model, tmp_path / "in.weights.h5"), model(X)
    with pytest.raises(FoldError, match='"whole": true'):
        fold.file(source, None, plan("conv:bn", eps=1e-3))
    fold.file(source, tmp_path / "out.weights.h5", plan("conv:bn", eps=1e-3, whole=True))
    model.load_weights(tmp_path / "out.weights.h5")
    np.testing.assert_allclose(model(X), expected, 1e-5, 1e-5)


def test_by_default_the_file_fits_only_the_unchanged_model_even_with_branches(tmp_path):
    def model():
        x = keras.Input((3,))
        a, b = layers.Dense(4, use_bias=False, name="a")(x), layers.Dense(4, use_bias=False)(x)
        a = layers.BatchNormalization(name="bn")(a)
        return keras.Model(x, layers.Add()([a, layers.ReLU()(b)]))

    source = saved(original := model(), tmp_path / "in.weights.h5")
    fold.file(source, output := tmp_path / "out.weights.h5", plan("a:bn", eps=1e-3))
    (unchanged := model()).load_weights(output)
    np.testing.assert_allclose(unchanged(X), original(X), 1e-5, 1e-5)
    np.testing.assert_array_equal(unchanged.get_layer("bn").gamma, np.ones(4))
