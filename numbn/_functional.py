"""The six operations, and `moments`.

In every one, `channel_axis` names the axes that are kept, a gamma of None is 1, and a beta or a
cotangent of None is 0.
"""

import warnings
from typing import Never

from ._engine import ChannelAxis, checks, plan_for
from ._engine.arrays import Array, Axes
from ._engine.maths import operations
from ._results import (
    FixedGradients,
    FixedSecondOrderGradients,
    Gradients,
    Moments,
    SecondOrderGradients,
    Stats,
)

_NO_SETTINGS = (0.0, 0.0, 0.0)


def batch_norm(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    channel_axis: ChannelAxis = None,
    eps: float = 1e-5,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    decay: float = 0.9,
    out: Array | None = None,
    **refused: Never,
) -> Array:
    """Normalize each channel of x by its own mean and variance, then scale and shift it.

    Args:
        x: An array of float16, bfloat16, float32 or float64, of any rank and strides.
        gamma: The scale, in the channel shape.
        beta: The shift, in the channel shape.
        channel_axis: The axis or axes that are kept. By default they are the `gamma.ndim` axes
            after the first, or axis 1 if no argument has the channel shape.
        eps: What is added to the variance under the square root.
        running_mean: Updated in place, to `decay * old + (1 - decay) * batch`.
        running_var: Likewise, with the unbiased variance.
        decay: How much of the running statistics is kept.
        out: Where to put the result. It may be x.

    >>> import numpy as np
    >>> batch_norm(np.array([[1.0, 10.0], [3.0, 50.0]]), eps=0)
    array([[-1., -1.],
           [ 1.,  1.]])
    """
    if refused:
        checks.refuse_keywords("batch_norm", refused)
    values = x, gamma, beta, running_mean, running_var, out
    return normalize(values, channel_axis, eps, decay, keep_stats=False)[0]


def batch_norm_forward(
    x: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    *,
    channel_axis: ChannelAxis = None,
    eps: float = 1e-5,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    decay: float = 0.9,
    out: Array | None = None,
    **refused: Never,
) -> tuple[Array, Stats]:
    """`batch_norm`, which also returns the statistics that the gradients need."""
    if refused:
        checks.refuse_keywords("batch_norm_forward", refused)
    return normalize((x, gamma, beta, running_mean, running_var, out), channel_axis, eps, decay)


def normalize(
    values: tuple[Array | None, ...],
    channel_axis: ChannelAxis,
    eps: float,
    decay: float,
    keep_stats: bool = True,
    unbiased: bool = True,
) -> tuple[Array, Stats]:
    """The forward pass, with the options that its public callers fix."""
    _, _, _, running_mean, running_var, out = values
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var go together: pass both, or neither")
    eps, decay = checks.eps(eps), checks.decay(decay)
    plan, arrays = plan_for(
        operations.FORWARD, values, checks.channel_axis(channel_axis), keep_stats
    )
    if plan.count == 1:
        message = "x has one value per channel, so the result is beta whatever x holds"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    y, mean, residual, var, inv_std = plan.run(arrays, (eps, decay, unbiased))
    return y if out is None else out, Stats(mean, residual, var, inv_std, plan.channel_axes, eps)


def _unpack(stats: Stats) -> tuple[tuple[Array, ...], Axes]:
    if not isinstance(stats, Stats):
        raise TypeError(f"stats must come from batch_norm_forward, not be {type(stats).__name__}")
    return (stats.mean, stats._residual, stats.inv_std), stats.channel_axis


def batch_norm_backward(
    gy: Array | None, x: Array, gamma: Array | None, stats: Stats, *, out: Array | None = None
) -> Gradients:
    """The gradients of `sum(y * gy)`, where `y, stats = batch_norm_forward(x, gamma, ...)`.

    `out` takes the gradient of x, and may be gy.
    """
    found, axes = _unpack(stats)
    plan, arrays = plan_for(operations.BACKWARD, (x, gy, *found, gamma, out), axes)
    gx, ggamma, gbeta = plan.run(arrays, _NO_SETTINGS)
    return Gradients(gx if out is None else out, ggamma, gbeta)


def batch_norm_double_backward(
    ggx: Array | None,
    gggamma: Array | None,
    ggbeta: Array | None,
    gy: Array | None,
    x: Array,
    gamma: Array | None,
    stats: Stats,
) -> SecondOrderGradients:
    """The gradients of `sum(gx * ggx) + sum(ggamma * gggamma) + sum(gbeta * ggbeta)`,
    where `gx, ggamma, gbeta = batch_norm_backward(gy, x, gamma, stats)`."""
    found, axes = _unpack(stats)
    values = x, gy, ggx, *found, gamma, gggamma, ggbeta, None
    plan, arrays = plan_for(operations.SECOND_ORDER, values, axes)
    gx2, ggy2, ggamma2 = plan.run(arrays, _NO_SETTINGS)
    return SecondOrderGradients(gx2, ggamma2, ggy2)


def _run_fixed(
    operation: operations.Operation,
    values: tuple[Array | None, ...],
    channel_axis: ChannelAxis,
    eps: float,
) -> tuple[Array, ...]:
    settings = checks.eps(eps), 0.0, 0.0
    plan, arrays = plan_for(operation, values, checks.channel_axis(channel_axis))
    return plan.run(arrays, settings)


def fixed_batch_norm(
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    mean: Array,
    var: Array,
    *,
    channel_axis: ChannelAxis = None,
    eps: float = 1e-5,
    out: Array | None = None,
) -> Array:
    """Normalize each channel of x by a given mean and variance, then scale and shift it.

    `out` takes the result, and may be x.

    >>> import numpy as np
    >>> fixed_batch_norm(np.array([[7.0]]), None, None, [1.0], [4.0], eps=0)
    array([[3.]])
    """
    values = x, mean, var, gamma, beta, out
    (y,) = _run_fixed(operations.FIXED_FORWARD, values, channel_axis, eps)
    return y if out is None else out


def fixed_batch_norm_backward(
    gy: Array | None,
    x: Array,
    gamma: Array | None,
    mean: Array,
    var: Array,
    *,
    channel_axis: ChannelAxis = None,
    eps: float = 1e-5,
    out: Array | None = None,
) -> FixedGradients:
    """The gradients of `sum(y * gy)`, where `y = fixed_batch_norm(x, gamma, beta, mean, var)`.

    `out` takes the gradient of x, and may be gy.
    """
    values = x, gy, mean, var, gamma, out
    gx, *others = _run_fixed(operations.FIXED_BACKWARD, values, channel_axis, eps)
    return FixedGradients(gx if out is None else out, *others)


def fixed_batch_norm_double_backward(
    ggx: Array | None,
    gggamma: Array | None,
    ggbeta: Array | None,
    ggmean: Array | None,
    ggvar: Array | None,
    gy: Array | None,
    x: Array,
    gamma: Array | None,
    mean: Array,
    var: Array,
    *,
    channel_axis: ChannelAxis = None,
    eps: float = 1e-5,
) -> FixedSecondOrderGradients:
    """The gradients of `fixed_batch_norm_backward`'s results, given a cotangent for each."""
    values = x, gy, ggx, mean, var, gamma, gggamma, ggbeta, ggmean, ggvar, None
    results = _run_fixed(operations.FIXED_SECOND_ORDER, values, channel_axis, eps)
    gx2, ggy2, ggamma2, gmean2, gvar2 = results
    return FixedSecondOrderGradients(gx2, ggamma2, gmean2, gvar2, ggy2)


def moments(x: Array, *, channel_axis: ChannelAxis = 1) -> Moments:
    """The count, mean and variance of each channel, to `merge` with those of other batches.

    >>> import numpy as np
    >>> both = moments(np.array([[0.0]])).merge(moments(np.array([[2.0], [4.0]])))
    >>> both.count, both.mean
    (3, array([2.]))
    """
    plan, arrays = plan_for(operations.MOMENTS, (x, None), checks.channel_axis(channel_axis))
    mean, residual, var = plan.run(arrays, _NO_SETTINGS)
    return Moments(plan.count, mean, var, _residual=residual)
