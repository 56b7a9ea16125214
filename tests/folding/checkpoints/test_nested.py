"""Nested mappings, Flax's variables and its files."""

import copy

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

from numbn import fold
from numbn._folding.checkpoints import read_folded
from numbn.fold import FoldError

from .models import plan, save, state

X = np.random.default_rng(0).normal(size=(2, 5, 5, 3)).astype(np.float32)
FLAT = state(net__0__conv=(4, 3, 1), net__0__bn=4, head=(2, 4))


def variables():
    return {
        "params": {"fc": {"kernel": np.array([[3.0]]), "bias": None}, "bn": {"scale": np.ones(1)}},
        "batch_stats": {"bn": {"mean": np.ones(1), "var": np.array([4.0])}},
        "rest": {"step": 7, "name": "net", "ragged": [[1], [2, 3]], "empty": {}, 0: None},
    }


FOLDED = {"params": {"fc": {"kernel": [[1.5]], "bias": [-0.5]}}, "rest": variables()["rest"]}


@given(st.lists(st.sampled_from(["nest", "tuple", "slash"]), min_size=3, max_size=3))
def test_any_form_of_keys_comes_back(joints):
    def shaped(flat):
        root = {}
        for key, array in flat.items():
            first, *words = [int(word) if word.isdigit() else word for word in key.split(".")]
            owner, name = root, (first,)
            for joint, word in zip(joints, words, strict=False):
                if joint == "nest":
                    owner, name = owner.setdefault(name if name[1:] else name[0], {}), (word,)
                else:
                    name = (*name, word) if joint == "tuple" else (*name[:-1], f"{name[-1]}/{word}")
            owner[name if name[1:] else name[0]] = array
        return root

    folded, _ = fold.weights(shaped(FLAT), plan("net/0/conv:net/0/bn"))
    assert_equal(folded, shaped(fold.weights(FLAT, plan("*conv:*bn"))[0]))


def test_other_leaves_stay_and_the_input_is_unchanged():
    tree = variables()
    folded, _ = fold.weights(tree, plan("fc:bn", eps=0))
    assert_equal(folded, FOLDED)
    assert folded["rest"]["ragged"] is tree["rest"]["ragged"]
    assert_equal(tree, variables())


def test_a_leaf_of_a_pair_that_numpy_cannot_take_is_not_passed_over():
    tree = variables()
    tree["params"]["fc"]["bias"] = [[1], [2, 3]]
    with pytest.raises(FoldError, match="'params/fc/bias' does not convert"):
        fold.weights(tree, plan("fc:bn"))


def test_a_mapping_that_holds_itself_is_refused():
    tree = variables()
    tree["again"] = tree
    with pytest.raises(FoldError, match="nested deeper than the limit"):
        fold.suggest(tree, eps=0)


def test_averaged_parameters_that_share_the_statistics_are_refused():
    tree = variables()
    with pytest.raises(FoldError, match="'ema_params/bn/scale' is an average of 'params/bn/scale'"):
        fold.weights(tree | {"ema_params": variables()["params"]}, plan("fc:bn"))

    model, pairs = state(conv=(4, 3, 1), bn=4), plan("model/conv:model/bn")
    average = {key: array.copy() for key, array in model.items()}
    assert_equal(fold.weights({"model": model, "ema": average}, pairs)[0]["ema"], average)
    del average["bn.running_mean"], average["bn.running_var"]
    with pytest.raises(FoldError, match="no statistics of its own"):
        fold.weights({"model": model, "ema": average}, pairs)


class TestMsgpack:
    def test_what_is_not_folded_comes_through(self, tmp_path):
        msgpack = pytest.importorskip("msgpack")
        rest = {"scalar": msgpack.ExtType(3, b"any"), "bytes": b"\xff", "list": [np.ones(2)]}
        source = save(tmp_path / "model.msgpack", variables() | rest)
        fold.file(source, tmp_path / "out.msgpack", plan("fc:bn", eps=0), keep_norms=False)
        arrays = {"kernel": np.array([[1.5]]), "bias": np.array([-0.5])}
        expected = save(tmp_path / "expected.msgpack", FOLDED | {"params": {"fc": arrays}} | rest)
        assert (tmp_path / "out.msgpack").read_bytes() == expected.read_bytes()

    def test_a_damaged_file_is_refused(self, tmp_path):
        source = save(tmp_path / "model.msgpack", variables())
        whole = source.read_bytes()
        four_billion_items = b"\xdd\xff\xff\xff\xff"
        for content in (whole[:5], whole[:-1], whole + b"\0", four_billion_items, b"<html>"):
            source.write_bytes(content)
            with pytest.raises(FoldError, match="truncated, damaged or not in the Flax"):
                fold.suggest(source, eps=0)

    def test_arrays_in_chunks_fold_and_flax_reads_them(self, tmp_path, monkeypatch):
        serialization = pytest.importorskip("flax.serialization")
        monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 10)
        monkeypatch.setattr("numbn._folding.checkpoints.formats.msgpack._CHUNK_BYTES", 10)
        arrays = state(ml_dtypes.bfloat16, conv=(4, 3, 1), bn=4)
        (tmp_path / "in.msgpack").write_bytes(serialization.msgpack_serialize(arrays))
        fold.file(
            tmp_path / "in.msgpack", tmp_path / "out.msgpack", plan("conv:bn"), keep_norms=False
        )
        data, expected = (
            (tmp_path / "out.msgpack").read_bytes(),
            fold.weights(arrays, plan("conv:bn")),
        )
        assert b"chunks" in data
        assert_equal(serialization.msgpack_restore(data), expected[0])
        assert_equal(read_folded(tmp_path / "out.msgpack"), (expected[0], None))


def trained(tree):
    """Give every float in a pytree a value that matters."""
    import jax

    rng = np.random.default_rng(0)

    def draw(path, leaf):
        if leaf.dtype != np.float32:
            return leaf
        lowest = 0.2 if "var" in jax.tree_util.keystr(path) else -1
        return jax.numpy.asarray(rng.uniform(lowest, 1, leaf.shape), leaf.dtype)

    return jax.tree_util.tree_map_with_path(draw, tree)


class TestLinen:
    @pytest.fixture(scope="class")
    @staticmethod
    def net():
        nn = pytest.importorskip("flax.linen")

        class Net(nn.Module):
            norms: bool

            @nn.compact
            def __call__(self, x):
                def normed(x):
                    return nn.relu(nn.BatchNorm(use_running_average=True)(x) if self.norms else x)

                sharded = nn.with_partitioning(nn.initializers.ones, (None, None, None, "model"))
                x = normed(nn.Conv(4, (3, 3), use_bias=not self.norms, kernel_init=sharded)(x))
                return normed(nn.Conv(7, (1, 1))(x))

        return Net

    @pytest.mark.parametrize("form", ["dict", "frozen", "tuples", "file"])
    def test_variables_fold_as_they_come(self, net, form, tmp_path):
        import flax
        import jax

        old, like = (trained(jax.eval_shape(net(n).init, jax.random.key(0), X)) for n in (1, 0))
        if form == "file":
            (source := tmp_path / "in.msgpack").write_bytes(flax.serialization.to_bytes(old))
            fold.file(
                source,
                output := tmp_path / "out.msgpack",
                fold.suggest(source, eps=1e-5, trust_names=True),
                keep_norms=False,
            )
            new = flax.serialization.from_bytes(like, output.read_bytes())
        else:
            forms = {"frozen": flax.core.freeze, "tuples": flax.traverse_util.flatten_dict}
            shape = forms.get(form, dict)
            new, _ = fold.weights(shape(old), fold.suggest(shape(old), eps=1e-5, trust_names=True))
            assert jax.tree.structure(new) == jax.tree.structure(shape(like))
            new = flax.traverse_util.unflatten_dict(new) if form == "tuples" else new
        assert_allclose(net(False).apply(new, X), net(True).apply(old, X), 1e-5, 1e-5)

    @pytest.mark.parametrize("wrapper", ["WeightNorm", "SpectralNorm"])
    def test_a_kernel_that_is_rescaled_at_each_call_is_refused(self, wrapper):
        nn = pytest.importorskip("flax.linen")
        import jax

        class Net(nn.Module):
            @nn.compact
            def __call__(self, x):
                options = {"update_stats": False} if wrapper == "SpectralNorm" else {}
                return nn.BatchNorm(True)(getattr(nn, wrapper)(nn.Dense(4))(x, **options))

        old = trained(jax.eval_shape(Net().init, jax.random.key(0), X))
        with pytest.raises(FoldError, match=f"{wrapper}_0/Dense_0/kernel/.* unknown part"):
            fold.weights(old, plan("Dense_0:BatchNorm_0"))


class TestNnx:
    @staticmethod
    def net(norms):
        nnx = pytest.importorskip("flax.nnx")
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Conv(3, 4, (3, 3), use_bias=not norms, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs) if norms else nnx.identity,
            nnx.Dropout(0.5, rngs=rngs),
            nnx.Linear(4, 7, rngs=rngs),
            nnx.BatchNorm(7, use_scale=False, rngs=rngs) if norms else nnx.identity,
        )
        model.eval()
        nnx.update(model, trained(nnx.state(model)))
        return nnx, model

    @pytest.mark.parametrize("keep_norms", [False, True])
    @pytest.mark.parametrize("form", ["state", "pure", "flat"])
    def test_a_state_folds_as_it_comes(self, form, keep_norms):
        jax = pytest.importorskip("jax")
        (nnx, model), (_, target) = self.net(True), self.net(keep_norms)
        forms = {"pure": nnx.to_pure_dict, "flat": lambda state: dict(nnx.to_flat_state(state))}
        shape = forms.get(form, copy.copy)
        old = shape(nnx.state(model))
        new, report = fold.weights(
            old, fold.suggest(old, eps=1e-5, trust_names=True), keep_norms=keep_norms
        )
        assert len(report.folded) == 2
        assert jax.tree.structure(new) == jax.tree.structure(shape(nnx.state(target)))
        nnx.update(target, nnx.from_flat_state(new) if form == "flat" else new)
        assert_allclose(target(X), model(X), 1e-5, 1e-5)

    def test_a_kernel_that_is_rescaled_at_each_call_is_refused(self):
        nnx = pytest.importorskip("flax.nnx")
        rngs = nnx.Rngs(0)
        layer = nnx.WeightNorm(nnx.Linear(4, 7, rngs=rngs), rngs=rngs)
        old = nnx.state(nnx.Sequential(layer, nnx.BatchNorm(7, rngs=rngs)))
        with pytest.raises(FoldError, match="unknown part"):
            fold.weights(old, plan("layers/0/layer_instance:layers/1"))

    def test_a_stored_box_is_seen_through(self):
        def boxed(tree):
            if isinstance(tree, dict):
                return {name: boxed(item) for name, item in tree.items() if item is not None}
            return {"value": tree}

        folded, _ = fold.weights(boxed(variables()), plan("fc:bn", eps=0))
        assert_equal(folded, boxed(FOLDED))
