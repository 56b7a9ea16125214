"""Train on tiny batches whose samples are alike, with batch renormalization and without.

The task is to tell two clusters apart. Each batch of four comes from one cluster, as consecutive
frames of a video or one speaker's utterances do. A plain norm subtracts the batch's own mean, and
with it all that tells the clusters apart, so the classifier learns nothing. Renormalization
corrects each batch towards the running statistics, which keeps the difference.
"""

import numpy as np

import numbn

WIDTH, BATCH_SIZE, STEPS, RATE = 8, 4, 2000, 0.05


def samples(rng, labels):
    return (5 + (labels[:, None] - 0.5) * 2 + rng.standard_normal((len(labels), WIDTH))).astype(
        "f4"
    )


def accuracy(renorm):
    rng = np.random.default_rng(0)
    norm, weight = numbn.BatchNorm(WIDTH, decay=0.99, renorm=renorm), np.zeros(WIDTH, "f4")
    for _ in range(STEPS):
        labels = np.full(BATCH_SIZE, rng.integers(2))
        y = norm(samples(rng, labels))
        errors = ((1 / (1 + np.exp(-y @ weight)) - labels) / BATCH_SIZE).astype("f4")
        gradients = norm.backward(np.outer(errors, weight))
        weight -= RATE * errors @ y
        norm.gamma -= RATE * gradients.gamma
        norm.beta -= RATE * gradients.beta

    labels = rng.integers(2, size=2000)
    return np.mean((norm.eval()(samples(rng, labels)) @ weight > 0) == labels)


if __name__ == "__main__":
    print(f"plain norm:   {accuracy(None):.1%} right")
    print(f"renormalized: {accuracy((3.0, 5.0)):.1%} right")
