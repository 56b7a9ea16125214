"""Records tests/data/keras from Keras 3 and tf_keras.

Run `python -m tests.folding.adapters.record_keras`.
"""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[2] / "data" / "keras"


def randomize(model, seed=0):
    """Give every norm statistics of its own, and a fifth of the gammas a negative sign."""
    rng = np.random.default_rng(seed)
    for weight in filter(lambda weight: hasattr(weight, "name"), model.weights):  # no vocabulary
        name, shape = weight.name.rpartition("/")[2], tuple(weight.shape)
        if name.startswith(("gamma", "moving_variance")):
            sign = rng.choice([1, 1, 1, 1, -1], shape) if name.startswith("gamma") else 1
            weight.assign(sign * rng.uniform(0.7, 1.3, shape))
        elif name.startswith(("beta", "bias", "moving_mean")):
            weight.assign(rng.normal(0, 0.2, shape))
    return model


def recorded_model(keras):
    """Without its norms, Keras puts "short" before "long", and their weights have one shape."""
    layers, norm = keras.layers, keras.layers.BatchNormalization
    x = keras.Input((5, 5, 2), name="image")
    long = layers.Conv2D(3, 2, padding="same", name="long")(x)
    long = norm(name="second")(norm(scale=False, epsilon=0.1, name="first")(long))
    short = layers.ReLU()(layers.Conv2D(3, 2, padding="same", use_bias=False, name="short")(x))
    y = norm(name="kept")(layers.Add()([long, short]))
    block = [
        layers.ReLU(),
        layers.SeparableConv2D(2, 2, use_bias=False, name="sep"),
        norm(name="bn"),
    ]
    y = layers.ReLU()(keras.Sequential(block, name="block")(y))
    y = layers.GlobalAveragePooling2D()(norm(center=False, name="pooled")(y))
    return keras.Model(x, norm(name="logits")(layers.Dense(3, name="dense")(y)))


if __name__ == "__main__":
    import keras
    import tf_keras

    FOLDER.mkdir(exist_ok=True)
    arrays = {"x": np.random.default_rng(0).normal(size=(2, 5, 5, 2)).astype(np.float32)}
    for name, package in {"keras3": keras, "keras2": tf_keras}.items():
        package.utils.set_random_seed(0)
        model = recorded_model(package)
        model.compile("sgd", "mse")
        model.train_on_batch(arrays["x"], np.zeros((2, 3)))
        arrays[name] = np.asarray(randomize(model)(arrays["x"]))
        for suffix in (".keras", ".h5"):
            model.save(FOLDER / f"{name}{suffix}")
    np.savez(FOLDER / "io.npz", **arrays)
