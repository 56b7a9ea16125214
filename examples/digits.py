"""Train a small NumPy network on handwritten digits, with and without batch normalization.

The data is the UCI set of 1,797 8×8 images that scikit-learn ships.
"""

import importlib.util
import itertools
import time
import timeit

import numpy as np
from sklearn.datasets import load_digits

import numbn

WIDTHS = (64, *[128] * 6, 10)
EPOCHS, BATCH_SIZE = 10, 64
LEARNING_RATES = (0.01, 0.03, 0.1, 0.3, 1.0)


class Dense:
    def __init__(self, inputs, outputs, rng):
        self.weight = rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)).astype(np.float32)
        self.bias = np.zeros(outputs, np.float32)

    def __call__(self, x):
        self.x = x
        return x @ self.weight + self.bias

    def learn(self, gy, rate):
        gx = gy @ self.weight.T
        self.weight -= rate * (self.x.T @ gy)
        self.bias -= rate * gy.sum(0)
        return gx


class Relu:
    def __call__(self, x):
        self.active = x > 0
        return x * self.active

    def learn(self, gy, rate):
        return gy * self.active


class Norm(numbn.BatchNorm):
    def learn(self, gy, rate):
        gradients = self.backward(gy)
        self.gamma -= rate * gradients.gamma
        self.beta -= rate * gradients.beta
        return gradients.x


def predict(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def train(images, labels, rate, normalized):
    rng = np.random.default_rng(0)
    *hidden, last = (Dense(*sizes, rng) for sizes in itertools.pairwise(WIDTHS))
    norms = [Norm(width) for width in WIDTHS[1:-1]]
    layers = []
    for dense, norm in zip(hidden, norms, strict=True):
        layers += [dense, norm, Relu()] if normalized else [dense, Relu()]
    layers.append(last)

    for _ in range(EPOCHS):
        for batch in np.array_split(rng.permutation(len(images)), len(images) // BATCH_SIZE):
            logits = predict(layers, images[batch])
            gy = np.exp(logits - logits.max(1, keepdims=True))
            gy /= gy.sum(1, keepdims=True)
            gy[np.arange(len(batch)), labels[batch]] -= 1  # the gradient of the cross-entropy
            gy /= len(batch)
            for layer in reversed(layers):
                gy = layer.learn(gy, rate)
    for norm in norms:
        norm.eval()
    return layers


def show_accuracy(images, labels):
    order = np.random.default_rng(0).permutation(len(images))
    seen, unseen = order[:1400], order[1400:]
    print(f"Accuracy on {len(unseen)} unseen digits, after {EPOCHS} epochs\n")
    print("learning rate   without   with BatchNorm")
    for rate in LEARNING_RATES:
        scores = []
        for normalized in (False, True):
            with np.errstate(all="ignore"):  # without norms, the high rates diverge
                layers = train(images[seen], labels[seen], rate, normalized)
                scores.append(np.mean(predict(layers, images[unseen]).argmax(1) == labels[unseen]))
        print(f"{rate:13}   {scores[0]:7.1%}   {scores[1]:14.1%}")


def show_speed(images):
    """Normalize a hidden layer's activations for the whole data set, each way that is at hand."""
    x = Dense(64, 512, np.random.default_rng(0))(images)
    ways = {
        "numbn": lambda: numbn.batch_norm(x),
        "NumPy": lambda: (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5),
    }
    if importlib.util.find_spec("torch"):
        import torch

        tensor = torch.from_numpy(x)
        ways["PyTorch"] = lambda: torch.nn.functional.batch_norm(tensor, None, None, training=True)

    exact = x.astype(np.float64)
    exact = (exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-5)
    print(f"\nNormalizing {x.shape[0]} × {x.shape[1]} activations\n")
    print("           time   largest error")
    for name, way in ways.items():
        error = np.abs(np.asarray(way()) - exact).max()
        time.sleep(0.3)  # for the previous library's threads to stop spinning
        seconds = np.median(timeit.repeat(way, number=1, repeat=100))
        print(f"{name:7} {seconds * 1e6:5.0f} µs   {error:12.1e}")


if __name__ == "__main__":
    digits = load_digits()
    pixels = (digits.data / 16).astype(np.float32)
    print("The first run compiles the kernels, which takes a few seconds.\n")
    show_accuracy(pixels, digits.target)
    show_speed(pixels)
