"""Train a small network wholly inside one `@njit` function, to tell two spirals apart."""

import numba
import numpy as np

import numbn

WIDTH, BATCH_SIZE, STEPS, RATE = 32, 64, 3000, 0.2


def spirals(count, rng):
    """Points far from the origin, which a network without a norm would struggle with."""
    turn, label = rng.uniform(0.5, 3 * np.pi, count), rng.integers(2, size=count)
    angle = turn + np.pi * label
    return 100 + turn[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1), label


@numba.njit(cache=True)
def product(left, right):
    """A matrix product. Numba's own needs SciPy."""
    result = np.zeros((left.shape[0], right.shape[1]))
    for row in range(left.shape[0]):
        for middle in range(left.shape[1]):
            for column in range(right.shape[1]):
                result[row, column] += left[row, middle] * right[middle, column]
    return result


@numba.njit(cache=True)
def train(points, labels, weights, gamma, beta, mean, var):
    """Two hidden layers, each with a norm and a ReLU, and a logistic output."""
    for step in range(STEPS):
        start = step * BATCH_SIZE % len(points)
        rate = RATE * (1 - step / STEPS)  # so that the running statistics catch up at the end
        inputs, saved = [points[start : start + BATCH_SIZE]], []
        for layer in range(2):
            x = product(inputs[layer], weights[layer])
            y, stats = numbn.batch_norm_forward(
                x,
                gamma[layer],
                beta[layer],
                running_mean=mean[layer],
                running_var=var[layer],
                activation="relu",
            )
            inputs.append(y)
            saved.append((x, stats))

        gradient = product(inputs[2], weights[2])
        for row in range(BATCH_SIZE):
            chance = 1 / (1 + np.exp(-gradient[row, 0]))
            gradient[row, 0] = (chance - labels[start + row]) / BATCH_SIZE

        for layer in (2, 1, 0):
            if layer < 2:
                x, stats = saved[layer]
                gradient, ggamma, gbeta = numbn.batch_norm_backward(
                    gradient, x, gamma[layer], stats
                )
                descend(gamma[layer], ggamma, rate)
                descend(beta[layer], gbeta, rate)
            gweight = product(inputs[layer].T, gradient)
            gradient = product(gradient, weights[layer].T)
            descend(weights[layer].ravel(), gweight.ravel(), rate)


@numba.njit(cache=True)
def descend(parameter, gradient, rate):
    for at in range(len(parameter)):
        parameter[at] -= rate * gradient[at]


def main():
    rng = np.random.default_rng(0)
    weights = tuple(rng.normal(0, 0.3, shape) for shape in [(2, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)])
    gamma, var = np.ones((2, 2, WIDTH))
    beta, mean = np.zeros((2, 2, WIDTH))
    train(*spirals(50 * BATCH_SIZE, rng), weights, gamma, beta, mean, var)

    y, labels = spirals(1000, rng)
    for layer in range(2):
        arrays = gamma[layer], beta[layer], mean[layer], var[layer]
        y = numbn.fixed_batch_norm(y @ weights[layer], *arrays, activation="relu")
    print(f"accuracy on new points: {np.mean((y @ weights[2] > 0)[:, 0] == labels):.1%}")


if __name__ == "__main__":
    main()
