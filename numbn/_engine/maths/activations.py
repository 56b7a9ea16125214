"""The activations φ. At their kinks, and for NaN, they do as PyTorch's do.

A new one is an entry in ACTIVATIONS. `slope` is the one setting that any of them may have.
"""

from collections.abc import Callable
from typing import NamedTuple

from .reals import Real, where
from .special import exp_of_negative, normal


class Activation(NamedTuple):
    value: Callable[[Real, Real], Real]  # φ(z), from z and the slope
    gate: Callable[[Real, Real, Real], Real]  # g·φ′(z), from g, z and the slope
    curvature: Callable[[Real], Real] | None = None  # φ″(z), unless that is 0


def clamp(z: Real, low: Real, high: Real) -> Real:
    z = where(z < low, low, z)
    return where(z > high, high, z)


def _logistic(z: Real) -> tuple[Real, Real, Real]:
    """σ(z), σ′(z) and |2σ(z) − 1|, none of them by a subtraction from 1."""
    decayed = exp_of_negative(-abs(z))
    upper = 1.0 / (1.0 + decayed)
    lower = decayed * upper
    return where(z < 0.0, lower, upper), lower * upper, upper - lower


def _silu_gate(g: Real, z: Real, _: Real) -> Real:
    sigma, rise, _ = _logistic(z)
    return g * (z * rise + sigma)


def _silu_curvature(z: Real) -> Real:
    _, rise, spread = _logistic(z)
    return rise * (2.0 - abs(z) * spread)


def _gelu_gate(g: Real, z: Real, _: Real) -> Real:
    distribution, density = normal(z)
    return g * (z * density + distribution)


ACTIVATIONS = {
    "relu": Activation(
        lambda z, _: where(z < 0.0, 0.0, z),
        lambda g, z, _: where(z <= 0.0, 0.0, g),
    ),
    "relu6": Activation(
        lambda z, _: clamp(z, 0.0, 6.0),
        lambda g, z, _: where((z <= 0.0) | (z >= 6.0), 0.0, g),
    ),
    "leaky_relu": Activation(
        lambda z, slope: where(z > 0.0, z, z * slope),
        lambda g, z, slope: where(z > 0.0, g, g * slope),
    ),
    "hardswish": Activation(
        lambda z, _: z * (clamp(z + 3.0, 0.0, 6.0) * (1 / 6)),
        lambda g, z, _: where(z <= -3.0, 0.0, where(z < 3.0, g * (z * (1 / 3) + 0.5), g)),
        lambda z: where(abs(z) < 3.0, 0.0 * z + 1 / 3, 0.0),
    ),
    "silu": Activation(lambda z, _: z * _logistic(z)[0], _silu_gate, _silu_curvature),
    "gelu": Activation(
        lambda z, _: z * normal(z)[0], _gelu_gate, lambda z: normal(z)[1] * (2.0 - z * z)
    ),
}
