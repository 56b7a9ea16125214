"""Layers as PyTorch computes them, and their weights as other frameworks store them."""

import numpy as np
import pytest

from numbn import fold

EPS = 1e-3


def random_norm(rng, channels, *, positive=False):
    """Return gamma, beta, mean and var."""
    gamma = rng.uniform(0.5, 2, channels) * (1 if positive else rng.choice([-1, 1], channels))
    return (
        gamma,
        rng.normal(size=channels),
        rng.normal(size=channels),
        rng.uniform(0.1, 2, channels),
    )


def scale_shift(statistics):
    return fold.ScaleShift.from_batch_norm(*statistics, eps=EPS)


def batch_norm(x, statistics):
    torch = pytest.importorskip("torch")
    gamma, beta, mean, var = map(torch.tensor, statistics)
    return torch.nn.functional.batch_norm(torch.tensor(x), mean, var, gamma, beta, eps=EPS).numpy()


def layer(kind, x, weight, bias, groups=1, **options):
    """Apply a layer whose weight is in PyTorch's layout."""
    torch = pytest.importorskip("torch")
    arguments = [None if a is None else torch.tensor(a.copy()) for a in (x, weight, bias)]
    if kind == "affine":
        return torch.nn.functional.linear(*arguments).numpy()
    name = f"conv{'_transpose' if kind == 'deconv' else ''}{weight.ndim - 2}d"
    return getattr(torch.nn.functional, name)(*arguments, groups=groups, **options).numpy()


def stored(weight, kind, axes, inputs):
    """Rearrange a weight in PyTorch's layout into `axes`."""
    if "m" in axes:
        return np.einsum(f"im...->{axes}", weight.reshape(inputs, -1, *weight.shape[2:]))
    if axes == "o...":
        return weight[:, 0]
    return np.einsum(f"{'io' if kind == 'deconv' else 'oi'}...->{axes}", weight)


def restored(weight, kind, axes, shape):
    """Undo `stored`."""
    order = "im" if "m" in axes else "o" if axes == "o..." else "io" if kind == "deconv" else "oi"
    return np.einsum(f"{axes}->{order}...", weight).reshape(shape)
