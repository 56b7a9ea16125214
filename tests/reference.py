"""Batch normalization in plain float64 NumPy, for the kernels to be compared with.

It shares no algebra with them: the second order is the first order's steps, differentiated one by
one. `test_reference.py` checks it against finite differences.
"""

import math

import numpy as np


class Reference:
    """Every operation on one x. With `mean` and `var`, the statistics are given ones."""

    def __init__(self, x, gamma, axes, eps, mean=None, var=None):
        self.x = np.asarray(x, np.float64)
        kept = {axis % self.x.ndim for axis in axes}
        self.summed = tuple(axis for axis in range(self.x.ndim) if axis not in kept)
        self.count = int(np.prod([self.x.shape[axis] for axis in self.summed]))
        self.gamma = self.spread(gamma, 1.0)
        self.fixed = mean is not None
        if self.fixed:
            self.mean, self.var = self.spread(mean), self.spread(var)
            self.centred = self.x - self.mean
        else:
            self.mean = self.average(self.x)
            self.centred = self.centre(self.x - self.mean)  # twice, for what rounding left
            self.var = self.average(self.centred**2)
        self.r = (self.var + eps) ** -0.5

    def spread(self, values, absent=0.0):
        if values is None:
            return absent
        return np.expand_dims(np.asarray(values, np.float64), self.summed)

    def full(self, values):
        return np.zeros_like(self.x) if values is None else np.asarray(values, np.float64)

    def squeeze(self, values):
        return np.squeeze(values, self.summed)

    def sum(self, values):
        return np.sum(values, self.summed, keepdims=True)

    def average(self, values):
        return self.sum(values) / max(self.count, 1)

    def centre(self, values):
        return values - self.average(values)

    def forward(self, beta=None):
        return self.gamma * self.centred * self.r + self.spread(beta)

    def running(self, mean, var, decay, ddof=1):
        estimate = self.squeeze(self.var) * self.count / max(self.count - ddof, 1)
        old = np.asarray(mean, np.float64), np.asarray(var, np.float64)
        new = self.squeeze(self.mean), estimate
        return [decay * a + (1 - decay) * b for a, b in zip(old, new, strict=True)]

    def backward(self, gy):
        """gx, ggamma and gbeta; with given statistics also gmean and gvar."""
        g, centred, r = self.full(gy), self.centred, self.r
        gx = self.gamma * r * g
        ggamma, gbeta = r * self.sum(g * centred), self.sum(g)
        gmean, gvar = -self.sum(gx), -0.5 * self.gamma * r**2 * ggamma
        if self.fixed:
            return gx, *map(self.squeeze, (ggamma, gbeta, gmean, gvar))
        gx = gx + (gmean + 2 * centred * gvar) / max(self.count, 1)
        return gx, self.squeeze(ggamma), self.squeeze(gbeta)

    def double_backward(self, gy, ggx, gggamma, ggbeta, ggmean=None, ggvar=None):
        """gx2, ggamma2 and ggy2; with given statistics, gmean2 and gvar2 before the last."""
        g, u, centred, r, gamma = self.full(gy), self.full(ggx), self.centred, self.r, self.gamma
        a, b, c, d = map(self.spread, (gggamma, ggbeta, ggmean, ggvar))
        if not self.fixed:  # gmean and gvar are then steps on the way to gx
            c, d = self.average(u), 2 * self.average(u * centred)
        sum_ug = self.sum((u - c) * g)
        moment = self.sum(g * centred)

        # The scalar is γr·Σ(u − c)g + (ar − ½dγr³)·moment + bΣg.
        per_moment = a * r - 0.5 * d * gamma * r**3
        ggy2 = gamma * r * (u - c) + per_moment * centred + b
        ggamma2 = r * sum_ug - 0.5 * d * r**3 * moment
        gr = gamma * sum_ug + (a - 1.5 * d * gamma * r**2) * moment
        gvar2 = -0.5 * r**3 * gr
        gcentred = per_moment * g
        if self.fixed:
            gmean2 = -self.sum(gcentred)
            return gcentred, *map(self.squeeze, (ggamma2, gmean2, gvar2)), ggy2
        gd = -0.5 * gamma * r**3 * moment
        gcentred = gcentred + 2 * (gvar2 * centred + gd * u) / max(self.count, 1)
        return self.centre(gcentred), self.squeeze(ggamma2), ggy2


def activation_at(activation, z):
    """φ(z), φ′(z) and φ″(z)."""
    name, slope = activation if isinstance(activation, tuple) else (activation, 0.01)
    zero = np.zeros_like(z)
    if name == "silu":
        s = (1 + np.tanh(z / 2)) / 2
        return z * s, s + z * s * (1 - s), s * (1 - s) * (2 + z * (1 - 2 * s))
    if name == "gelu":
        below = np.vectorize(math.erfc, [float])(-z / 2**0.5) / 2
        density = np.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5
        return z * below, below + z * density, (2 - z**2) * density
    return {
        None: (z, zero + 1, zero),
        "relu": (np.maximum(z, 0), zero + (z > 0), zero),
        "relu6": (np.clip(z, 0, 6), zero + ((z > 0) & (z < 6)), zero),
        "leaky_relu": (np.where(z > 0, z, slope * z), np.where(z > 0, 1, slope), zero),
        "hardswish": (
            z * np.clip(z + 3, 0, 6) / 6,
            np.where(abs(z) < 3, z / 3 + 0.5, z > 0),
            (abs(z) < 3) / 3,
        ),
    }[name]
