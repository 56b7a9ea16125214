"""A norm's forward and backward inside `@njit` code: numbn's, and hand-written loops."""

from typing import Any

import numba
import numpy as np

import numbn

from .grid import EPS


@numba.njit
def by_numbn(x: Any, gy: Any, gamma: Any, beta: Any) -> Any:
    y, stats = numbn.batch_norm_forward(x, gamma, beta, eps=EPS)
    gx, ggamma, gbeta = numbn.batch_norm_backward(gy, x, gamma, stats)
    return y, gx, ggamma, gbeta


@numba.njit(error_model="numpy")
def by_hand(x: Any, gy: Any, gamma: Any, beta: Any) -> Any:
    """All in x's type, with the channels innermost so that LLVM vectorizes each loop."""
    rows, channels = x.shape
    y, gx, share = np.empty_like(x), np.empty_like(x), x.dtype.type(1 / rows)
    mean, r = np.zeros_like(gamma), np.zeros_like(gamma)
    ggamma, gbeta = np.zeros_like(gamma), np.zeros_like(gamma)
    for row in range(rows):
        for c in range(channels):
            mean[c] += x[row, c] * share
    for row in range(rows):
        for c in range(channels):
            r[c] += (x[row, c] - mean[c]) ** 2
    for c in range(channels):
        r[c] = 1 / np.sqrt(r[c] * share + EPS)
    for row in range(rows):
        for c in range(channels):
            y[row, c] = (x[row, c] - mean[c]) * r[c] * gamma[c] + beta[c]

    for row in range(rows):
        for c in range(channels):
            gbeta[c] += gy[row, c]
            ggamma[c] += gy[row, c] * (x[row, c] - mean[c]) * r[c]
    for row in range(rows):
        for c in range(channels):
            h = (x[row, c] - mean[c]) * r[c]
            gx[row, c] = gamma[c] * r[c] * (gy[row, c] - (gbeta[c] + h * ggamma[c]) * share)
    return y, gx, ggamma, gbeta


def repeated(step: Any) -> Any:
    """A hundred steps in one call from Python, whose own cost then does not count."""

    @numba.njit
    def steps(x: Any, gy: Any, gamma: Any, beta: Any) -> float:
        total = 0.0
        for _ in range(100):
            y, gx, _, _ = step(x, gy, gamma, beta)
            total += y[0, 0] + gx[0, 0]
        return total

    return steps
