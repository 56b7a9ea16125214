"""Keras saves each model here, and loads and runs what numbn makes of it."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from numbn._folding.adapters import fold_file
from numbn.fold import FoldError

from . import keras_reference as reference
from .keras_models import RandomNet
from .record_keras import FOLDER, randomize

pytestmark = pytest.mark.filterwarnings("ignore")


# A format is a package and the suffix of the file that it saves. Most tests run by default on each
# package's usual one, and those of how weights are stored run on all.
USUAL = ["keras.keras", "tf_keras.h5"]
OTHER = ["keras.h5", "tf_keras.keras"]
in_every_format = pytest.mark.parametrize("format", USUAL + OTHER)
in_archives = pytest.mark.parametrize("format", ["keras.keras", "tf_keras.keras"])
in_keras_3_archives = pytest.mark.parametrize("format", ["keras.keras"])


@pytest.fixture(params=[*USUAL, *(pytest.param(name, marks=pytest.mark.huge) for name in OTHER)])
def format(request):
    return request.param


@pytest.fixture
def keras(format):
    package = pytest.importorskip(Path(format).stem)
    package.utils.set_random_seed(0)
    return package


@pytest.fixture
def suffix(format):
    return Path(format).suffix


@pytest.fixture
def fold(keras, suffix, tmp_path):
    """Return the folded model, and the reasons by norm, once it predicts the same."""

    def fold(model, x=None, tolerance=2e-5, **custom):
        randomize(model).save(source := tmp_path / f"model{suffix}")
        report = fold_file(source, output := tmp_path / f"folded{suffix}", force=True).report
        folded = keras.models.load_model(output, custom)
        if x is None:
            rng = np.random.default_rng(0)
            x = [rng.normal(size=(2, *i.shape[1:])).astype(np.float32) for i in model.inputs]
            x = x[0] if len(x) == 1 else x
        for before, after in zip(flat(model(x)), flat(folded(x)), strict=True):
            assert after.dtype == before.dtype
            assert_allclose(after, before, 0, tolerance * np.abs(before).max())
        assert input_names(folded) == input_names(model)
        assert getattr(folded, "output_names", None) == getattr(model, "output_names", None)
        return folded, {kept.norm: kept.reason for kept in report.kept}

    return fold


def flat(outputs):
    if isinstance(outputs, dict):
        outputs = [outputs[key] for key in sorted(outputs)]
    return [np.asarray(y) for y in (outputs if isinstance(outputs, list | tuple) else [outputs])]


def input_names(model):
    return [layer.name for layer in model.layers if type(layer).__name__ == "InputLayer"]


def classes(model):
    nested = (classes(x) if hasattr(x, "layers") else [type(x).__name__] for x in model.layers)
    return [name for names in nested for name in names if name != "InputLayer"]


@in_every_format
def test_the_recorded_files_open_after_the_fold(keras, suffix, tmp_path):
    name = "keras3" if keras.__name__ == "keras" else "keras2"
    fold_file(FOLDER / f"{name}{suffix}", output := tmp_path / f"folded{suffix}")
    folded, recorded = keras.models.load_model(output), np.load(FOLDER / "io.npz")
    assert_allclose(folded(recorded["x"]), recorded[name], 0, 1e-5)
    assert classes(folded).count("BatchNormalization") == 1


def test_every_kind_of_layer_takes_the_norms_beside_it(keras, fold):
    layers, norm = keras.layers, keras.layers.BatchNormalization
    steps = [keras.Input((4, 4, 4, 2))]
    for rank, shape in ((3, (4, 4, 4, 4)), (2, (5, 5, 4)), (1, (9, 4))):
        conv, deconv = getattr(layers, f"Conv{rank}D"), getattr(layers, f"Conv{rank}DTranspose")
        steps += [layers.Flatten(), layers.Dense(int(np.prod(shape))), layers.Reshape(shape)]
        kinds = [conv(4, 2, use_bias=False), deconv(4, 1), conv(4, 1, groups=2 if rank == 2 else 1)]
        if rank < 3:
            kinds += [
                getattr(layers, f"DepthwiseConv{rank}D")(2, depth_multiplier=2, use_bias=False),
                getattr(layers, f"SeparableConv{rank}D")(4, 2, depth_multiplier=2, use_bias=False),
            ]
        for layer in kinds:
            steps += [layers.LeakyReLU(), norm(), layer, norm(scale=False)]
        steps += [layers.ELU(), deconv(4, 3, 2, use_bias=False), norm(center=False), layers.ELU()]
    folded, kept = fold(keras.Sequential(steps))
    assert not kept
    assert not {"BatchNormalization", "Activation"} & set(classes(folded))


def test_a_norm_passes_what_leaves_its_channels_alone(keras, fold):
    layers, norm = keras.layers, keras.layers.BatchNormalization
    first = {"data_format": "channels_first"}
    steps = [keras.Input((4, 4, 4)), layers.Conv2D(4, 1), layers.AveragePooling2D(3, 1, "same")]
    steps += [layers.UpSampling2D(interpolation="bilinear"), layers.Cropping2D(1)]
    steps += [layers.Resizing(4, 4), layers.SpatialDropout2D(0.5), layers.Permute((3, 1, 2))]
    steps += [norm(axis=1), layers.ELU(), norm(axis=1), layers.UpSampling2D(**first)]
    steps += [layers.Flatten(**first), layers.Dense(4, activation="tanh")]
    assert not fold(keras.Sequential(steps))[1]


def test_the_guards(keras, fold):
    layers = keras.layers

    def norm(name, **options):
        return layers.BatchNormalization(name=name, **options)

    x = keras.Input((4, 4))
    twice, shared = norm("twice"), layers.Dense(4)
    outputs = {
        "activation": norm("activation_")(layers.Dense(4, activation="relu")(x)),
        "axis": norm("axis_", axis=1)(layers.Dense(4)(x)),
        "twice": twice(layers.Dense(4)(twice(layers.Dense(4)(x)))),
        "shared": norm("shared_")(shared(shared(x))),
        "causal": layers.Conv1D(4, 2, padding="causal")(norm("causal_")(x)),
        "strided": layers.Conv1DTranspose(4, 1, 2)(norm("strided_")(x)),
        "max": norm("max_")(layers.MaxPooling1D()(layers.Dense(32)(x))),
        "zeros": norm("zeros_")(layers.ZeroPadding1D()(layers.Dense(4)(x))),
        "wrapped": layers.TimeDistributed(keras.Sequential([norm("wrapped_")]))(x),
    }
    _, kept = fold(keras.Model(x, outputs))
    reasons = {
        "activation_": "it ends in 'relu'",
        "axis_": "another axis",
        "twice": "called more than once",
        "shared_": "called more than once",
        "causal_": "the zeros that pad its input",
        "strided_": "with a stride",
        "max_": "negative or zero",
        "zeros_": "pads with zeros",
        "wrapped_": "inside the layer",
    }
    assert kept.keys() == reasons.keys()
    assert not {name for name, reason in reasons.items() if reason not in kept[name]}


@in_every_format
def test_nested_models_fold_inside_and_across_their_borders(keras, fold):
    layers, norm = keras.layers, keras.layers.BatchNormalization
    x = keras.Input((3,))
    long = norm()(norm()(layers.Dense(3, use_bias=False)(x)))
    frozen = layers.Dense(3, activation="tanh")
    tower = keras.Model(x, layers.Multiply()([long, layers.ELU()(frozen(x))]))
    head = keras.Sequential([norm(), layers.ELU(), layers.Dense(3), norm()])
    a, b = keras.Input((3,)), keras.Input((3,))
    y = head(layers.Dense(3)(layers.Concatenate()([tower(a), tower(b)])))
    folded, kept = fold(keras.Model([a, b], [y, tower(y)]))
    assert not kept
    assert "BatchNormalization" not in classes(folded)


def test_a_frozen_base_folds(keras, fold):
    layers, norm = keras.layers, keras.layers.BatchNormalization
    x = keras.Input((3,))
    base = keras.Model(x, layers.ReLU()(norm()(layers.Dense(3, use_bias=False)(x))))
    base.trainable = False
    x = keras.Input((3,))
    folded, _ = fold(keras.Model(x, layers.Dense(2)(base(x, training=False))))
    assert classes(folded) == ["Dense", "ReLU", "Dense"]


def test_custom_and_recurrent_layers_pass_through(keras, fold):
    layers, norm = keras.layers, keras.layers.BatchNormalization

    class Squared(layers.Dense):
        def call(self, x):
            return super().call(x) ** 2

    x = keras.Input((3, 3))
    y = norm(name="custom")(Squared(3)(x))
    y = norm()(layers.Dense(3)(layers.LSTM(3)(y)))
    assert list(fold(keras.Model(x, y), Squared=Squared)[1]) == ["custom"]


@in_archives
def test_a_norm_folds_through_the_operators_of_tensors(keras, fold):
    x = keras.Input((3,))
    a, b, c = (keras.layers.Dense(3)(x) for _ in range(3))
    y = keras.layers.BatchNormalization()(a - (b + c))
    y = keras.layers.BatchNormalization(name="constant")(keras.layers.Dense(3)(y) + 1.0)
    assert list(fold(keras.Model(x, y))[1]) == ["constant"]


@in_archives
def test_a_vocabulary_follows_its_layer_to_a_new_position(keras, fold):
    layers, x = keras.layers, keras.Input((1,), dtype="int64")

    def branch(words):
        lookup = layers.IntegerLookup(output_mode="multi_hot")
        lookup.adapt(np.array(words))
        return layers.Dense(2)(lookup(x))

    long = layers.BatchNormalization()(layers.BatchNormalization()(branch([1, 2])))
    y = layers.Multiply()([long, layers.ELU()(branch([3, 4]))])
    assert not fold(keras.Model(x, y), np.arange(5)[:, None])[1]


def test_a_norm_stays_where_the_type_changes(keras, fold):
    layers, half = keras.layers, {"dtype": "mixed_float16"}

    def norm(name, **options):
        return layers.BatchNormalization(name=name, **options)

    pixels, x = keras.Input((4,), dtype="uint8"), keras.Input((4,))
    outputs = [
        layers.Dense(4)(norm("casts_integers")(pixels)),
        layers.Dense(4, **half)(norm("shields")(x)),
        norm("widens")(layers.Dense(4, **half)(x)),
        layers.Dense(4)(layers.Dropout(0.5, **half)(norm("narrowed_on_the_way")(x))),
        norm("folds", **half)(layers.Dense(4, **half)(x)),
    ]
    inputs = [np.uint8([[0, 7, 200, 255]]), np.float32([[1, -2, 3, 0.5]])]
    _, kept = fold(keras.Model([pixels, x], outputs), inputs, tolerance=2e-3)
    assert kept.keys() == {"casts_integers", "shields", "widens", "narrowed_on_the_way"}
    assert all("changes the type of its input" in reason for reason in kept.values())


@in_every_format
def test_a_norm_stays_if_keras_may_run_it_in_training_mode(keras, fold):
    layers = keras.layers

    def pair(name, x, **call):
        return layers.BatchNormalization(name=name)(layers.Dense(4)(layers.ELU()(x)), **call)

    x, inner = keras.Input((4,)), keras.Input((4,))
    y = pair("early", x)
    late = pair("late", pair("itself", y, training=True))
    beside = pair("beside", y)
    shielded = keras.Model(inner, pair("shielded", inner))(late, training=False)
    _, kept = fold(keras.Model(x, [shielded, beside]), tolerance=1e-3)
    assert kept.keys() == (
        {"itself", "late", "beside"} if keras.__name__ == "keras" else {"itself"}
    )
    assert all("training=True" in reason for reason in kept.values())


@in_archives
@pytest.mark.parametrize("holder", ["custom", "wrapped custom", "wrapped model"])
def test_so_it_does_after_a_layer_that_may_pass_training_on(keras, fold, holder):
    layers = keras.layers

    class AlwaysDropping(layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.dropout = layers.Dropout(0.0)

        def call(self, x):
            return self.dropout(x, training=True)

        def compute_output_shape(self, shape):
            return shape

    if holder == "wrapped model":
        layer = keras.Model(x := keras.Input((4,)), layers.Dropout(0.0)(x, training=True))
    else:
        layer = AlwaysDropping()
    steps = [keras.Input((3, 4)), layers.Dense(4), layers.BatchNormalization(), layers.ELU()]
    steps += [layer if holder == "custom" else layers.TimeDistributed(layer)]
    steps += [layers.Dense(4), layers.BatchNormalization(name="late")]
    _, kept = fold(keras.Sequential(steps), tolerance=1e-4, AlwaysDropping=AlwaysDropping)
    assert list(kept) == (["late"] if keras.__name__ == "keras" else [])


@pytest.mark.parametrize("format", ["tf_keras.keras"])
def test_a_norm_along_the_rows_stays_after_a_conv_with_two_batch_axes(keras, fold):
    layers = keras.layers

    class Opaque(layers.Layer):
        def call(self, x):
            return x

    steps = [keras.Input((2, 2, 2, 2)), Opaque(), layers.Conv2D(2, 1)]
    _, kept = fold(keras.Sequential([*steps, layers.BatchNormalization(3)]), Opaque=Opaque)
    assert ["another axis" in reason for reason in kept.values()] == [True]


@in_keras_3_archives
def test_an_activation_function_is_not_counted_as_a_layer(keras, fold):
    layers, x = keras.layers, keras.Input((4,))
    y = keras.activations.relu(layers.BatchNormalization()(layers.Dense(4)(x)))
    assert not fold(keras.Model(x, layers.ReLU()(layers.Dense(4)(y))))[1]


def test_a_layer_that_keeps_its_name_keeps_its_output(keras, fold):
    layers, norm = keras.layers, keras.layers.BatchNormalization
    y = x = keras.Input((3,))
    steps = [layers.Dense(4, name="first"), norm(), layers.ELU(name="first_folded")]
    steps += [norm(), layers.Dropout(0.5, name="embedding"), layers.Dense(2, name="logits")]
    for step in steps:
        y = step(y)
    folded, _ = fold(model := keras.Model(x, y))
    names = [layer.name for layer in folded.layers[1:]]
    assert names == ["first_folded_folded", "first_folded", "embedding_folded", "logits"]
    before, after = (
        keras.Model(m.input, m.get_layer("first_folded").output)(np.eye(3)) for m in (model, folded)
    )
    assert_allclose(after, before, 0, 1e-5)


def test_time_distributed_layers_fold_as_they_do_without_it(keras, fold):
    layers, norm = keras.layers, keras.layers.BatchNormalization
    steps = [layers.Conv2D(3, 1, use_bias=False), layers.AveragePooling2D(1), norm(), layers.ELU()]
    steps += [layers.Conv2D(3, 1), norm(axis=1, name="rows"), layers.ELU()]
    steps += [norm(axis=3), layers.Flatten(), layers.Dense(3), layers.ELU(), layers.Dense(3)]
    steps += [norm(axis=1)]
    model = keras.Sequential([keras.Input((3, 3, 3, 3)), *map(layers.TimeDistributed, steps)])
    folded, kept = fold(model)
    assert ["another axis" in reason for reason in kept.values()] == [True]
    assert len(folded.layers) == len(steps) - 2  # the last norm leaves an Activation


@in_archives
def test_a_layer_that_two_time_distributed_share_takes_no_norm(keras, suffix, tmp_path):
    layers, x = keras.layers, keras.Input((3, 3))
    dense = layers.Dense(3)
    y = layers.BatchNormalization(name="bn")(layers.TimeDistributed(dense)(x))
    keras.Model(x, layers.TimeDistributed(dense)(y)).save(source := tmp_path / f"model{suffix}")
    assert [kept.norm for kept in fold_file(source, None).report.kept] == ["bn"]


@in_keras_3_archives
def test_quantized_and_lora_layers_stay_and_bfloat16_folds(keras, fold):
    layers = keras.layers
    steps = [keras.Input((4,))]
    for name in ("int8", "lora", "bfloat16"):
        options = {"dtype": name} if name == "bfloat16" else {}
        steps += [layers.Dense(4, **options), layers.BatchNormalization(name=name, **options)]
        steps += [layers.ELU()]
    model = keras.Sequential(steps)
    model.layers[0].quantize("int8")
    model.layers[3].enable_lora(2)
    _, kept = fold(model, tolerance=2**-6)
    assert list(kept) == ["int8", "lora"]
    assert "it is quantized" in kept["int8"]
    assert "it has LoRA weights" in kept["lora"]


@in_archives
def test_a_subclassed_model_is_sent_to_the_plan_route(keras, suffix, tmp_path):
    class Mine(keras.Model):
        def call(self, x):
            return x

    (model := Mine())(np.zeros((1, 2)))
    model.save(tmp_path / "model.keras")
    with pytest.raises(
        FoldError, match=r"subclassed model, 'Mine'.*\. Call its save_weights.*numbn plan"
    ):
        fold_file(tmp_path / "model.keras", None)


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(150), marks=pytest.mark.huge)])
def test_random_models_load_and_agree(keras, fold, seeds):
    """The file comes from Keras, which has loaded the reference's config and agrees with it."""
    nets = (RandomNet(2 * seed + (keras.__name__ == "keras")) for seed in seeds)
    for net in (net for net in nets if not net.first):  # which TensorFlow cannot run on a CPU
        made = net.model(net.x, *net.outputs)
        config = reference.config_of(made).replace("float64", "float32")
        model = keras.Model.from_config(json.loads(config)["config"])
        assert [layer.name for layer in model.layers] == [
            layer["name"] for layer in reference.layers_of(made)
        ]
        fold(model, tolerance=1e-4)


@pytest.mark.huge
@pytest.mark.parametrize(
    ("name", "folded", "kept"),
    [
        ("MobileNetV2", 52, 0),
        ("ResNet50", 53, 0),
        ("EfficientNetB0", 49, 0),
        ("Xception", 40, 0),
        ("InceptionV3", 94, 0),
        ("DenseNet121", 59, 62),
    ],
)
def test_applications(keras, fold, name, folded, kept):
    options = {"weights": None, "input_shape": (96, 96, 3), "classifier_activation": None}
    model = getattr(keras.applications, name)(**options)
    result, reasons = fold(model, tolerance=1e-4)
    assert len(reasons) == classes(result).count("BatchNormalization") == kept
    assert len(result.layers) == len(model.layers) - folded
