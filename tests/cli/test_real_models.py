"""Files that real frameworks wrote, folded from the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ..folding.checkpoints.models import DATA, run_recorded_net

both_modes = pytest.mark.parametrize(("flag", "keep"), [("", True), ("--no-keep-norms", False)])
KERAS = DATA / "keras_model.weights.h5"


@both_modes
def test_the_chainer_model_reproduces_its_output(numbn, flag, keep):
    pairs = "--pair conv1:bn1 --pair deconv2:bn2:deconv:2 --pair fc3:bn3"
    assert (
        numbn("fold", DATA / "chainer_model.npz", "-o out.npz --eps 2e-5", pairs, flag).status == 0
    )
    arrays, recorded = dict(np.load("out.npz")), dict(np.load(DATA / "chainer_model_io.npz"))
    layers = [
        (arrays[f"{name}/W"], arrays.get(f"{name}/b")) for name in ("conv1", "deconv2", "fc3")
    ]
    parts = ("gamma", "beta", "avg_mean", "avg_var")
    norms = [[arrays[f"bn{n}/{part}"] for part in parts] if keep else None for n in (1, 2, 3)]
    assert_allclose(run_recorded_net(recorded["x"], layers, norms, 2e-5, 2), recorded["y"], 0, 1e-5)
    assert len(arrays) == (20 if keep else 6)


@both_modes
def test_the_nnabla_model_reproduces_its_output(numbn, flag, keep):
    h5py = pytest.importorskip("h5py")
    numbn("plan", DATA / "nnabla_model.h5", "--eps 1e-5 --trust-names -o plan.json")
    assert numbn("fold", DATA / "nnabla_model.h5", "-o out.h5 --plan plan.json", flag).status == 0
    with h5py.File("out.h5") as file:
        scopes = [file[name] for name in ("conv1/conv", "deconv2/deconv", "fc3/affine")]
        layers = [[scope["W"][()], scope["b"][()] if "b" in scope else None] for scope in scopes]
        parts = ("gamma", "beta", "mean", "var")
        norms = [[file[f"bn{n}/bn/{p}"][()] for p in parts] if keep else None for n in (1, 2, 3)]
        assert ("bn1" in file) == bool(keep)
        # nnabla's loader sorts by index and reads need_grad.
        attributes = [dict(dataset.attrs) for scope in scopes for dataset in scope.values()]
    assert all(attrs["need_grad"] for attrs in attributes)
    assert len({attrs["index"] for attrs in attributes}) == len(attributes)
    layers[2][0] = layers[2][0].T
    recorded = dict(np.load(DATA / "nnabla_model_io.npz"))
    assert_allclose(run_recorded_net(recorded["x"], layers, norms, 1e-5, 1), recorded["y"], 0, 1e-5)


def keras_output(path, norms):
    """Load the recorded Keras model, with only the `norms` so numbered, and return its output."""
    keras = pytest.importorskip("keras")
    layers = keras.layers
    x = np.load(DATA / "keras_model_io.npz")["x"]

    def norm(number, **options):
        return [layers.BatchNormalization(**options)] if number in norms else []

    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            *[layers.Conv2D(4, 3, padding="same"), *norm(1), layers.ReLU()],
            layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, use_bias=2 not in norms),
            *[*norm(2, epsilon=1e-5), layers.ReLU(6)],
            *[layers.Conv2DTranspose(3, 4, 2, "same"), *norm(3, scale=False), layers.ReLU()],
            *[layers.Flatten(), layers.Dense(5), *norm(4)],
        ]
    )
    model.load_weights(path)
    return model(x)


@pytest.mark.parametrize(
    ("options", "norms"),
    [
        (["--plan", DATA / "keras_plan_v1.json", "--no-keep-norms"], []),
        (["--plan", DATA / "keras_plan_v1.json"], [1, 2, 3, 4]),
        (
            [
                "--eps 1e-3 --missing gamma --pair conv1:bn1 --pair deconv3:bn3:deconv",
                "--no-keep-norms",
            ],
            [2, 4],
        ),
        (
            ["--eps 1e-5 --pair depthwise_conv2d:layers/batch_normalization_1", "--no-keep-norms"],
            [1, 3, 4],
        ),
    ],
)
def test_the_keras_model_loads_in_keras_and_reproduces_its_output(numbn, options, norms):
    pytest.importorskip("keras")
    assert numbn("fold", KERAS, "-o out.weights.h5", *options).status == 0
    expected = np.load(DATA / "keras_model_io.npz")["y"]
    assert_allclose(keras_output("out.weights.h5", norms), expected, 0, 1e-5)


def test_a_keras_norm_with_three_arrays_is_left_to_the_user(numbn):
    pytest.importorskip("h5py")
    plan = json.loads(numbn("plan", KERAS, "--eps 1e-3 --trust-names --json").out)
    assert [pair["norm"] for pair in plan["pairs"]] == ["bn1", "bn2", "bn4"]
    assert [(pair["norm"], pair["missing"]) for pair in plan["unsure"]] == [("bn3", None)]
    assert "add --missing gamma" in plan["unsure"][0]["note"]
    plan = json.loads(numbn("plan", KERAS, "--eps 1e-3 --missing gamma --trust-names --json").out)
    assert [pair.get("missing") for pair in plan["pairs"]] == [None, None, "gamma", None]


def test_keras_separable_convs_and_norms_without_beta_fold(numbn):
    keras = pytest.importorskip("keras")
    layers, rng = keras.layers, np.random.default_rng(0)

    def build(folded):
        def norm(**options):
            return (
                layers.Identity() if folded else layers.BatchNormalization(center=False, **options)
            )

        separable = layers.SeparableConv1D(4, 3, use_bias=folded)
        return keras.Sequential(
            [keras.Input((5, 3)), separable, norm(), layers.Dense(4), norm(scale=False)]
        )

    model, folded, x = build(False), build(True), rng.normal(size=(2, 5, 3))
    model.set_weights([rng.uniform(0.5, 1, weight.shape) for weight in model.get_weights()])
    model.save_weights("model.weights.h5")
    pairs = "--pair layers/separable_conv1d:layers/batch_normalization "
    pairs += "--pair layers/dense:layers/batch_normalization_1 --no-keep-norms --whole"
    assert (
        numbn("fold model.weights.h5 -o out.weights.h5 --eps 1e-3 --missing beta", pairs).status
        == 0
    )
    folded.load_weights("out.weights.h5")
    assert_allclose(folded(x), model(x), 0, 1e-5)


def resnet18_logits(weights, x):
    """Run ResNet-18 from its state dict, with the norms and biases that it has."""
    functional = pytest.importorskip("torch").nn.functional

    def unit(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, weights.get(f"{conv}.bias"), stride, kernel.shape[-1] // 2)
        if f"{norm}.weight" not in weights:
            return x
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{n}" for stage in (1, 2, 3, 4) for n in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = unit(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        y = unit(y, f"{block}.conv2", f"{block}.bn2", 1)
        if stride == 2:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.network
@both_modes
def test_a_trained_resnet_18_keeps_its_logits(numbn, flag, keep):
    torch, hub = pytest.importorskip("torch"), pytest.importorskip("huggingface_hub")
    load = pytest.importorskip("safetensors.torch").load_file
    source = Path(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    numbn("plan", source, "--eps 1e-5 --trust-names -o plan.json")
    result = numbn("fold", source, "-o out.safetensors --plan plan.json --json", flag)
    report = json.loads(result.out)
    assert (len(report["folded"]), report["kept"]) == (20, {})

    original, folded = load(source), load("out.safetensors")
    assert (folded.keys() == original.keys()) == bool(keep)
    x = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    assert_allclose(resnet18_logits(folded, x), resnet18_logits(original, x), 0, 1e-4)
