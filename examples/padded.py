"""Train on padded sequences of different lengths, with the norm's mask and without it.

The task is to tell whether a noisy sequence lies above or below a level. The training batches
are padded to a fixed length, and the test sequences come one by one with no padding. Without a
mask, the norm's statistics are mostly those of the padding, so the network sees the real values
squeezed together, and learns them slowly.
"""

import numpy as np

import numbn

LONGEST, WIDTH, LEVEL = 100, 8, 20.0


def padded_batch(rng, size):
    lengths, labels = rng.integers(5, 40, size), rng.integers(0, 2, size)
    mask = np.arange(LONGEST) < lengths[:, None]
    values = LEVEL + (labels[:, None] - 0.5) + rng.standard_normal((size, LONGEST))
    return (values * mask)[:, None].astype(np.float32), mask, labels


class Network:
    """A pointwise layer, a norm with ReLU, the mean over the valid positions, and a classifier."""

    def __init__(self, rng, uses_mask):
        self.first = rng.standard_normal((WIDTH, 1)).astype(np.float32)
        self.norm = numbn.BatchNorm(WIDTH, activation="relu")
        self.last, self.uses_mask = np.zeros(WIDTH), uses_mask

    def __call__(self, x, mask):
        y = self.norm(self.first * x, mask=mask if self.uses_mask else None)
        self.shares = (mask / mask.sum(1, keepdims=True))[:, None]
        self.features = (y * self.shares).sum(2)
        return self.features @ self.last

    def learn(self, x, mask, labels, rate=0.5):
        errors = (1 / (1 + np.exp(-self(x, mask))) - labels) / len(labels)
        gy = np.outer(errors, self.last)[..., None] * self.shares
        gradients = self.norm.backward(gy.astype(np.float32))
        self.last -= rate * errors @ self.features
        self.norm.gamma -= rate * gradients.gamma
        self.norm.beta -= rate * gradients.beta


def main():
    print(f"The values have mean {LEVEL:.1f} and variance 1.25.")
    for uses_mask in (False, True):
        rng = np.random.default_rng(0)
        network = Network(rng, uses_mask)
        for _ in range(150):
            network.learn(*padded_batch(rng, 32))
        norm, weight = network.norm.eval(), network.first[0, 0]
        mean, var = norm.running_mean[0] / weight, norm.running_var[0] / weight**2
        right = [
            (network(x[None, :, mask], mask[None, mask]) > 0) == label
            for x, mask, label in zip(*padded_batch(rng, 500), strict=True)
        ]
        print(
            f"{'With' if uses_mask else 'Without'} the mask, the norm has found mean "
            f"{mean:.1f} and variance {var:.2f}."
            f" Accuracy: {np.mean(right):.0%}"
        )


if __name__ == "__main__":
    main()
