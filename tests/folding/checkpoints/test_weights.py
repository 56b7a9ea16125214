import copy
import cProfile
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from numbn import BatchNorm, fold
from numbn.fold import FoldError

from .models import plan, randomized, state

PAIR = state(conv=(4, 3, 3, 3), bn=4)


def nets(nn):
    """Return models in which module 0 or 1 is a norm, and the fields of their pair."""
    after, scale = {"direction": "next"}, {"direction": "scale", "kind": "conv"}
    norm = nn.BatchNorm2d
    return {
        "conv": ([nn.Conv2d(4, 6, 3, padding=1), norm(6)], {}),
        "no bias": ([nn.Conv2d(4, 6, 3, bias=False, groups=2), norm(6)], {}),
        "no bias or beta": ([nn.Conv2d(4, 6, 3, bias=False), norm(6, affine=False)], {}),
        "deconv": (
            [nn.ConvTranspose2d(4, 4, 2, 2, groups=2), norm(4)],
            {"kind": "deconv", "groups": 2},
        ),
        "depthwise": ([nn.Conv2d(4, 8, 3, groups=4), norm(8)], {"kind": "depthwise"}),
        "next": (
            [norm(4), nn.Conv2d(4, 6, 3, groups=2)],
            after | {"kind": "conv", "groups": 2, "padding": 0},
        ),
        "next, no bias": (
            [norm(4), nn.Conv2d(4, 6, 1, bias=False)],
            after | {"kind": "conv", "padding": "same"},
        ),
        "next deconv": (
            [norm(4), nn.ConvTranspose2d(4, 6, 3, padding=2)],
            after | {"kind": "deconv", "padding": 2, "stride": 1},
        ),
        "flatten": (
            [norm(4), nn.Flatten(), nn.Linear(100, 3)],
            after | {"flatten": "channels_first"},
        ),
        "scale": ([norm(4), nn.Conv2d(4, 6, 3, padding=1)], scale),
        "scale, relu": (
            [norm(4, affine=False), nn.ReLU(), nn.Conv2d(4, 6, 3, padding=1)],
            scale | {"activation": "relu"},
        ),
    }


@pytest.mark.parametrize("keep_norms", [False, True])
def test_the_folded_state_loads_strictly_and_computes_the_same(keep_norms):
    torch = pytest.importorskip("torch")
    x = torch.randn(2, 4, 5, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for name, (modules, fields) in nets(torch.nn).items():
        model = randomized(torch.nn.Sequential(*modules))
        layer, norm = (len(model) - 1, 0) if "direction" in fields else (0, 1)
        pair = (f"{layer}:{norm}", fields)
        arrays, report = fold.weights(model.state_dict(), plan(pair), keep_norms=keep_norms)

        folded = copy.deepcopy(model)
        if report.folded[0].norm_removed:
            folded[norm] = torch.nn.Identity()
        if report.folded[0].bias_added:
            folded[layer].bias = torch.nn.Parameter(torch.zeros(model[layer].out_channels).double())
        folded.load_state_dict({key: torch.tensor(array) for key, array in arrays.items()})
        assert_allclose(folded(x).detach(), model(x).detach(), atol=1e-10, err_msg=name)
        assert report.folded[0].norm_removed == (not keep_norms and not name.startswith("scale"))


def test_a_norm_that_is_kept_only_shifts():
    arrays, _ = fold.weights(PAIR, plan("conv:bn", eps=0.25), keep_norms=True)
    assert list(arrays) == list(PAIR)
    assert_array_equal(arrays["bn.weight"], 1)
    assert_array_equal(arrays["bn.running_mean"], 0)
    assert_array_equal(arrays["bn.running_var"], 0.75)


def test_the_callers_arrays_are_unchanged_and_the_rest_is_reported():
    arrays = state(conv=(4, 3, 3, 3), bn=4, other=5)
    before = copy.deepcopy(arrays)
    folded, report = fold.weights(arrays, plan("conv:bn"))
    np.testing.assert_equal(arrays, before)
    assert list(folded)[:3] == ["conv.weight", "conv.bias", "other.weight"]
    assert report.kept == {"other": "no pair names it"}


@pytest.mark.parametrize(
    ("layer", "norm", "names"),
    [
        ("params/Conv_0/", "{}/BatchNorm_0/", "Conv_0:BatchNorm_0"),
        ("params.stem.conv.", "{}.stem.bn.", "stem.conv:stem.bn"),
        ("conv/", "bn/", "conv:bn"),
    ],
)
def test_flax_names_with_and_without_collections(layer, norm, names):
    arrays = {
        layer + "kernel": np.ones((1, 2, 2)),
        norm.format("params") + "scale": np.array([2.0, 6.0]),
        norm.format("params") + "bias": np.array([1.0, 1.0]),
        norm.format("batch_stats") + "mean": np.array([0.0, 1.0]),
        norm.format("batch_stats") + "var": np.array([1.0, 4.0]),
    }
    folded, _ = fold.weights(arrays, plan(names, eps=0))
    assert {key: array.tolist() for key, array in folded.items()} == {
        layer + "kernel": [[[2, 3], [2, 3]]],
        layer + "bias": [1, -2],
    }


@pytest.mark.parametrize(
    ("kind", "shape", "axes", "scales"),
    [
        ("deconv", (1, 2, 1), "io...", [[[1], [2]]]),
        ("deconv", (1, 1, 2), "i...o", [[[1, 2]]]),
        ("conv", (1, 1, 2), "o...i", [[[1]], [[2]]]),
    ],
)
def test_an_nnabla_norm_shows_whether_channels_are_last(kind, shape, axes, scales):
    arrays = {f"up/{kind}/W": np.ones((2, 2, 2)), "up/bn/gamma": np.reshape([1.0, 2.0], shape)}
    arrays |= {"up/bn/mean": np.zeros(shape), "up/bn/var": np.ones(shape)}
    folded, report = fold.weights(arrays, plan(("up:up", {"kind": kind}), eps=0))
    assert_array_equal(folded[f"up/{kind}/W"], np.broadcast_to(scales, (2, 2, 2)))
    assert report.folded[0].axes == axes


def test_other_frameworks_have_one_layout_whatever_the_shape_of_the_norm():
    arrays = {key: a if a.ndim > 1 else a.reshape(1, 1, 1, -1) for key, a in PAIR.items()}
    assert fold.weights(arrays, plan("conv:bn"))[1].folded[0].axes == "oi..."


@pytest.mark.parametrize("options", [{}, {"scale": False}, {"scale": False, "shift": False}])
@pytest.mark.parametrize(("weight", "bias"), [("weight", "bias"), ("kernel", "bias"), ("W", "b")])
def test_the_state_of_numbns_own_layer_folds_beside_any_weight(weight, bias, options, rng):
    norm = BatchNorm(3, dtype=np.float64, **options)
    drawn = {k: rng.uniform(0.5, 2, 3) for k, array in norm.state_dict().items() if array.ndim}
    norm.load_state_dict(drawn)
    x, matrix = rng.normal(size=(2, 3, 3))
    folded, _ = fold.weights(
        {"fc": {weight: matrix}, "bn": norm.state_dict()},
        plan(("fc:bn", {"axes": "io"}), framework="chainer" if weight == "W" else None),
    )
    assert list(folded) == ["fc"]
    assert_allclose(x @ folded["fc"][weight] + folded["fc"][bias], norm.eval()(x @ matrix))


def test_a_pair_may_state_its_own_axes():
    arrays = {"fc.weight": np.ones((2, 2)), "bn.running_mean": [0, 0], "bn.running_var": [1, 4]}
    folded, _ = fold.weights(arrays, plan(("fc:bn", {"axes": "io"}), eps=0))
    assert folded["fc.weight"].tolist() == [[1, 0.5], [1, 0.5]]


def test_each_star_stands_for_what_it_matched_and_layers_without_a_norm_are_passed_over():
    shape = (4, 4, 3)
    arrays = state(a__conv1=shape, a__bn1=4, b__conv2=shape, b__bn2=4, b__bn1=4, head__conv=shape)
    _, report = fold.weights(arrays, plan("*conv*:*bn*"))
    assert [(p.layer, p.norm) for p in report.folded] == [
        ("a.conv1", "a.bn1"),
        ("b.conv2", "b.bn2"),
    ]


@pytest.mark.parametrize("pair", ["conv:bn", "module.conv:module.bn", "conv*:bn*"])
def test_the_prefix_of_data_parallel_is_optional_and_stays(pair):
    folded, _ = fold.weights({f"module.{key}": array for key, array in PAIR.items()}, plan(pair))
    assert list(folded) == ["module.conv.weight", "module.conv.bias"]


TWO = state(conv1=(4, 4, 3, 3), bn1=4, conv2=(4, 4, 3, 3), bn2=4)
NEXT = {"direction": "next"}
KERAS = {"c/vars/0": np.ones((1, 2, 2))} | {f"n/vars/{i}": np.ones(2) for i in range(3)}
REFUSALS = {
    "no layer 'conv3'; did you mean 'conv2'": (TWO, "conv3:bn1"),
    "no batch norm 'conv2'": (TWO, "conv1:conv2"),
    r"matches nothing: no layer like 'fc\*'": (TWO, "fc*:bn*"),
    "layer 'conv1' is claimed twice": (TWO, "conv*:bn*", "conv1:bn2"),
    "norm 'bn1' is claimed twice": (TWO, "conv1:bn1", "conv2:bn1"),
    "'conv1.weight' is tied to 'conv2.weight'": (
        TWO | {"conv2.weight": TWO["conv1.weight"]},
        "conv1:bn1",
    ),
    "is tied to 'view'": (PAIR | {"view": PAIR["conv.weight"][1:].T}, "conv:bn"),
    "use the full name": ({f"{m}/{k}": a.copy() for k, a in PAIR.items() for m in "ab"}, "conv:bn"),
    "its name suggests a deconv": (state(deconv=(4, 4, 3, 3), bn=4), "deconv:bn"),
    "LAYER:NORM:deconv": (state(up1=(4, 4, 3, 3), bn=4), "up1:bn"),
    r"shape \(8, 2, 3, 3\) suggests a deconv": (state(conv=(8, 2, 3, 3), bn=4), "conv:bn"),
    "only if its groups are 2, as in LAYER:NORM:deconv:2": (
        state(up=(4, 3, 4, 4), bn=6),
        ("up:bn", {"kind": "deconv"}),
    ),
    "with an even kernel": (state(conv=(4, 4, 2, 2), bn=4), "conv:bn"),
    r"at 'conv': the layer has 4 output channels, but the norm has 5": (
        state(conv=(4, 3, 1), bn=5),
        "conv*:bn*",
    ),
    "weight is int8": (PAIR | {"conv.weight": np.ones((4, 3, 1), np.int8)}, "conv:bn"),
    "'conv.gain' plays an unknown part": (PAIR | {"conv.gain": np.ones(4)}, "conv:bn"),
    "needs the field 'kind'": (TWO, ("conv1:bn1", NEXT)),
    "needs the field 'stride'": (TWO, ("conv1:bn1", NEXT | {"kind": "deconv", "padding": 2})),
    "zeros that pad": (TWO, ("conv1:bn1", NEXT | {"kind": "conv", "padding": 1})),
    "ReLU6's cap": (
        TWO,
        ("conv1:bn1", {"direction": "scale", "kind": "conv", "activation": "relu6"}),
    ),
    "eps below 1": (TWO, ("conv1:bn1", {"direction": "scale", "kind": "conv", "eps": 1})),
    "does not store which one it lacks": (KERAS, "c:n"),
    "scale=False, add --missing gamma; if center=False, --missing beta": (KERAS, "c:n"),
    "is named as affine": (
        {k.replace("c/", "dense/"): a for k, a in KERAS.items()},
        ("dense:n", {"kind": "conv", "missing": "beta"}),
    ),
    "found no batch norm": (fold.weights(PAIR, plan("conv:bn"))[0], "conv:bn"),
    "state the framework": (PAIR | KERAS, "conv:bn"),
    "two entries have the path 'a/b'": (PAIR | {"a/b": 1, "a": {"b": 2}}, "conv:bn"),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_gives_its_reason(reason):
    arrays, *pairs = REFUSALS[reason]
    with pytest.raises(FoldError, match=reason):
        fold.weights(arrays, plan(*pairs))


def test_a_tensor_that_numpy_cannot_take_is_named():
    torch = pytest.importorskip("torch")
    for tensor in (torch.ones(1, dtype=torch.bfloat16), torch.ones(1, requires_grad=True)):
        with pytest.raises(FoldError, match="'odd' does not convert to a NumPy array"):
            fold.weights(PAIR | {"odd": tensor}, plan("conv:bn"))


def test_keras_norms_that_stay_are_renumbered_even_if_they_cannot_be_folded():
    norm = "layers/batch_normalization"
    arrays = {"layers/dense/vars/0": np.ones((2, 2))}
    for suffix, count in {"": 4, "_1": 7, "_2": 2}.items():
        arrays |= {f"{norm}{suffix}/vars/{index}": np.ones(2) for index in range(count)}
    folded, _ = fold.weights(arrays, plan(f"dense:{norm}"))
    paths = Counter(key.partition("/vars/")[0] for key in folded)
    assert paths == {"layers/dense": 2, norm: 7, f"{norm}_1": 2}


def test_neighbours_in_one_buffer_are_not_tied():
    buffer = np.ones((2, 4, 4, 3, 3))
    arrays = TWO | {"conv1.weight": buffer[0], "conv2.weight": buffer[1]}
    assert len(fold.weights(arrays, plan("conv*:bn*"))[1].folded) == 2


def test_the_work_grows_in_step_with_the_number_of_layers():
    def calls(layers):
        sizes = {"conv": (4, 3, 1), "bn": 4}
        arrays = state(**{f"{name}{n}": sizes[name] for n in range(layers) for name in sizes})
        with cProfile.Profile() as profile:
            assert (
                len(
                    fold.weights(arrays, fold.suggest(arrays, eps=1e-5, trust_names=True))[1].folded
                )
                == layers
            )
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # compiles the regular expressions
    assert calls(200) < 10.5 * calls(20)


@pytest.mark.parametrize("key", ["fc.lora.a", "fc.quantizer.observer.scale", "fc/lora/a"])
def test_an_array_anywhere_under_a_layer_bars_its_fold(key):
    arrays = state(fc=(4, 3), bn=4) | {key: np.ones(2), "fc2.gain": np.ones(2)}
    with pytest.raises(FoldError, match=f"{key!r} plays an unknown part"):
        fold.weights(arrays, plan("fc:bn"))
    assert key in fold.suggest(arrays, eps=0, trust_names=True)["unsure"][0]["note"]
    del arrays[key]
    assert fold.weights(arrays, plan("fc:bn"))[1].folded


def test_a_paired_norm_may_lie_inside_its_layer():
    nested = fold.weights(state(fc=(4, 3), fc__norm=4), plan("fc:fc.norm"))[0]
    np.testing.assert_equal(nested, fold.weights(state(fc=(4, 3), bn=4), plan("fc:bn"))[0])


def test_a_report_prints_a_line_for_each_norm():
    _, report = fold.weights(state(fc=(4, 3), bn=4, last=5), plan("fc:bn"))
    lines = ["folded 'bn' into 'fc'", "kept 'last': no pair names it", "1 folded, 1 kept"]
    assert str(report).splitlines() == lines


def test_a_zero_scale_before_a_layer_without_a_bias_cannot_stay_neutral():
    arrays = state(bn=3, fc=(4, 3)) | {"bn.weight": np.float32([1, 0, 1])}
    pairs = plan(("fc:bn", {"direction": "next"}))
    with pytest.raises(FoldError, match="use --no-keep-norms"):
        fold.weights(arrays, pairs, keep_norms=True)
    assert not fold.weights(arrays, pairs)[0]["fc.weight"][:, 1].any()
