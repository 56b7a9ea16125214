import numpy as np
import pytest

from numbn import fold

from .models import state


def suggested(arrays, section="pairs"):
    return [
        f"{pair['layer']}:{pair['norm']}"
        for pair in fold.suggest(arrays, eps=1e-5, trust_names=True)[section]
    ]


def resnet18():
    modules, pairs = {"conv1": (8, 3, 7, 7), "bn1": 8, "fc": (10, 64)}, ["conv1:bn1"]
    inputs = 8
    for stage, width in enumerate([8, 16, 32, 64], start=1):
        for block in (f"layer{stage}.0.", f"layer{stage}.1."):
            layers = {"conv1:bn1": inputs, "conv2:bn2": width}
            if inputs != width:
                layers["downsample.0:downsample.1"] = inputs
            for names, channels in layers.items():
                layer, norm = (block + name for name in names.split(":"))
                modules |= {layer: (width, channels, 3, 3), norm: width}
                pairs.append(f"{layer}:{norm}")
            inputs = width
    return state(**modules), pairs


def test_a_resnet_18_gets_exactly_its_20_pairs_whatever_the_order_of_its_keys():
    arrays, pairs = resnet18()
    assert len(pairs) == 20
    assert sorted(suggested(dict(sorted(arrays.items())))) == sorted(pairs)


def test_each_copy_of_a_model_in_a_checkpoint_gets_its_own_pairs():
    arrays = state(conv=(4, 3, 3, 3), bn=4)
    both = {f"{copy}/{key}": array for key, array in arrays.items() for copy in ("ema", "model")}
    assert suggested(both) == ["ema/conv:ema/bn", "model/conv:model/bn"]


def test_one_misfit_drops_the_whole_naming_rule():
    arrays = state(
        norm1=8, conv1=(4, 8, 1, 1), norm2=4, conv2=(4, 4, 3, 3), norm3=4, conv3=(8, 4, 1, 1)
    )
    plan = fold.suggest(arrays, eps=1e-5, trust_names=True)
    assert plan["pairs"] == plan["unsure"] == []
    assert ["pre-activation" in entry["note"] for entry in plan["unpaired"]] == [True] * 3


@pytest.mark.parametrize("inputs", [8, 2, 1], ids=["dense", "grouped", "depthwise"])
def test_pre_activation_blocks_of_one_width_are_not_offered_as_safe(inputs):
    blocks = {
        f"blocks.{n}.{name}": size
        for n in (0, 1)
        for name, size in [("bn1", 8), ("conv1", (8, inputs, 3, 3))]
    }
    arrays = state(conv1=(8, 3, 3, 3), bn1=8, **blocks)
    assert suggested(arrays) == ["conv1:bn1"]
    assert suggested(arrays, "unsure") == [
        "blocks.0.conv1:blocks.0.bn1",
        "blocks.1.conv1:blocks.1.bn1",
    ]
    assert (
        len(fold.weights(arrays, fold.suggest(arrays, eps=1e-5, trust_names=True))[1].folded) == 1
    )


@pytest.mark.parametrize(
    "names",
    [
        "conv2d_1:batch_normalization_1",
        "Conv_0:BatchNorm_0",
        "conv2_block1_conv:conv2_block1_bn",
        "conv_dw_1:conv_dw_1_bn",
        "stem.convolution:stem.normalization",
        "features.9:features.10",
    ],
)
def test_common_habits_of_naming(names):
    layer, norm = names.split(":")
    assert suggested(state(**{layer: (4, 3, 3, 3), norm: 4})) == [names]


MOBILENET = {
    "conv_stem:bn1": (8, 3, 3, 3),
    "blocks.0.0.conv_dw:blocks.0.0.bn1": (8, 1, 3, 3),
    "blocks.0.0.conv_pw:blocks.0.0.bn2": (4, 8, 1, 1),
    "blocks.1.0.conv_pw:blocks.1.0.bn1": (24, 4, 1, 1),
    "blocks.1.0.conv_dw:blocks.1.0.bn2": (24, 1, 3, 3),
    "blocks.1.0.conv_pwl:blocks.1.0.bn3": (6, 24, 1, 1),
    "blocks.2.0.conv_exp:blocks.2.0.bn1": (12, 6, 3, 3),
    "blocks.2.0.conv_pwl:blocks.2.0.bn2": (6, 12, 1, 1),
    "conv_head:bn2": (16, 6, 1, 1),
}


def mobilenet():
    modules = {}
    for pair, shape in MOBILENET.items():
        layer, norm = pair.split(":")
        modules |= {layer: shape, norm: shape[0]}
    return state(**modules)


def test_the_norms_of_timms_mobilenets_are_numbered_by_their_place_in_a_block():
    assert sorted(suggested(mobilenet())) == sorted(MOBILENET)


def test_a_timm_block_with_a_layer_in_parts_is_not_taken_for_a_shorter_block():
    arrays = mobilenet()
    arrays["blocks.1.0.conv_pwl.0.weight"] = arrays.pop("blocks.1.0.conv_pwl.weight")
    assert sorted(suggested(arrays)) == sorted(p for p in MOBILENET if "blocks.1" not in p)


@pytest.mark.parametrize(
    "names", [("Conv_{}", "BatchNorm_{}"), ("conv2d_{}", "batch_normalization_{}")]
)
def test_automatic_numbers_are_trusted_only_if_every_layer_has_a_norm(names):
    layer, norm = (name.format for name in names)
    modules = {layer(0): (4, 3, 3, 3), layer(1): (4, 4, 3, 3), norm(0): 4}
    assert suggested(state(**modules)) == []
    assert "out of step" in fold.suggest(state(**modules), eps=0)["unsure"][0]["note"]
    assert len(suggested(state(**modules, **{norm(1): 4}))) == 2


def test_nnabla_layers_and_norms_may_share_a_scope():
    arrays = {"conv1/conv/W": np.ones((4, 3, 1)), "conv1/bn/mean": np.ones((1, 4, 1))}
    assert suggested(arrays | {"conv1/bn/var": np.ones((1, 4, 1))}) == ["conv1:conv1"]


def test_a_deconv_gets_its_groups_and_a_possible_one_is_unsure():
    plan = fold.suggest(
        state(deconv1=(4, 3, 4, 4), bn1=6, conv2=(6, 6, 2, 2), bn2=6, conv0=(4, 3, 3, 3), bn0=4),
        eps=0,
        trust_names=True,
    )
    assert [(pair["kind"], pair["groups"]) for pair in plan["pairs"]] == [
        ("conv", 1),
        ("deconv", 2),
    ]
    assert "check the kind" in plan["unsure"][0]["note"]


def test_a_square_conv_in_a_block_named_deconv_is_not_offered_as_a_deconv():
    shapes = {"deconv1.0": (8, 4, 3, 3), "deconv1.2": (4, 4, 3, 3), "deconv1.4": (4, 4, 4, 4)}
    norms = dict.fromkeys(["deconv1.1", "deconv1.3", "deconv1.5"], 4)
    arrays = state(**shapes, **norms)
    assert suggested(arrays) == ["deconv1.0:deconv1.1", "deconv1.4:deconv1.5"]
    assert suggested(arrays, "unsure") == ["deconv1.2:deconv1.3"]


def test_a_layer_that_two_norms_are_named_after_is_given_to_neither():
    assert suggested(state(conv1=(4, 3, 3, 3), bn1=4, norm1=4)) == []


@pytest.mark.parametrize("setting", [{"eps": -1}, {"eps": None}, {"framework": "caffe"}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(fold.FoldError, match=next(iter(setting))):
        fold.suggest(state(conv=(4, 3, 1), bn=4), **{"eps": 0} | setting)
