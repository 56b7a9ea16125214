"""The six operations, and `moments`.

In every one, `channel_axis` names the axes that are kept, a gamma of None is 1, and a beta or a
cotangent of None is 0.
"""

import functools
import warnings
from typing import Any, Never

import numpy as np

from . import _engine as engine
from ._engine import checks, passes
from ._engine.arrays import Array, Axes, placement
from ._engine.checks import Activation, ChannelAxis
from ._engine.maths import PLAIN, Fusion, Operation, fused, operations
from ._results import (
    FixedGradients,
    FixedSecondOrderGradients,
    Gradients,
    Moments,
    SecondOrderGradients,
    Stats,
)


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
    activation: Activation = None,
    residual: Array | None = None,
    mask: Array | None = None,
    out: Array | None = None,
    renorm: tuple[float, float] | None = None,
    ghost: int | None = None,
    **refused: Never,
) -> Array:
    """Normalize each channel of x by its own mean and variance, then scale and shift it.

    The result is `activation(gamma * normalized + beta + residual)`, all in one pass.

    Args:
        x: An array of float16, bfloat16, float32 or float64, of any rank and strides.
        gamma: The scale, in the channel shape.
        beta: The shift, in the channel shape.
        channel_axis: The axis or axes that are kept. By default they are the `gamma.ndim` axes
            after the first, or axis 1 if no argument has the channel shape.
        eps: What is added to the variance under the square root.
        running_mean: Updated in place, to `decay * old + (1 - decay) * batch`.
        running_var: Likewise, with the variance times m / max(m − 1, 1) for m valid values. A
            channel keeps both its old values if a new one is not finite in its type.
        decay: How much of the running statistics is kept.
        activation: "relu", "relu6", "leaky_relu" (slope 0.01), ("leaky_relu", slope),
            "hardswish", "silu" or "gelu" (the exact one). At a kink the gradient is PyTorch's,
            and that of the side which the forward pass took.
        residual: Added before the activation. It has x's shape and type.
        mask: Booleans or integers, nonzero where a position counts. Elsewhere the result and its
            gradients are 0, whatever x holds. Its shape is x's without the channel axes, or x's
            with 1 on those and on any others that it broadcasts over.
        out: Where to put the result. It may be x.
        renorm: `(r_max, d_max)` for batch renormalization, which needs the running statistics. With
            σ = √(running_var + eps) before this batch, the normalized values are multiplied by
            √(var + eps) / σ, clipped to [1 / r_max, r_max], and (mean − running_mean) / σ is added,
            clipped to ±d_max. No gradient passes through those two. `(1, 0)` is the plain norm.
        ghost: Each run of this many samples, along axis 0, is normalized by its own statistics. The
            last run may be shorter, and if it has one value a channel it joins the one before. The
            running statistics move once, by those of the whole batch.

    >>> import numpy as np
    >>> batch_norm(np.array([[1.0, 10.0], [3.0, 50.0]]), eps=0)
    array([[-1., -1.],
           [ 1.,  1.]])
    >>> batch_norm(np.array([[1.0], [3.0], [99.0]]), eps=0, activation="relu", mask=[1, 1, 0])
    array([[0.],
           [1.],
           [0.]])
    """
    if refused:
        checks.refuse_keywords("batch_norm", refused)
    named = {
        "x": x, "gamma": gamma, "beta": beta, "residual": residual, "mask": mask, "out": out,
        "running_mean": running_mean, "running_var": running_var, "eps": eps, "decay": decay,
        "renorm": renorm, "ghost": ghost,
    }  # fmt: skip
    return normalize(named, channel_axis, activation, keep_stats=False)[0]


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
    activation: Activation = None,
    residual: Array | None = None,
    mask: Array | None = None,
    out: Array | None = None,
    renorm: tuple[float, float] | None = None,
    ghost: int | None = None,
    **refused: Never,
) -> tuple[Array, Stats]:
    """`batch_norm`, which also returns the statistics that the gradients need.

    Those remember the activation, beta and a copy of the mask, but not the residual. With `ghost`,
    their arrays have a row for each run.
    """
    if refused:
        checks.refuse_keywords("batch_norm_forward", refused)
    named = {
        "x": x, "gamma": gamma, "beta": beta, "residual": residual, "mask": mask, "out": out,
        "running_mean": running_mean, "running_var": running_var, "eps": eps, "decay": decay,
        "renorm": renorm, "ghost": ghost,
    }  # fmt: skip
    return normalize(named, channel_axis, activation)[:2]


def _fusion_of(named: dict[str, Any], activation: Activation) -> Fusion:
    """What a call adds to the plain operation. This also settles its eps and its slope."""
    named["eps"], residual, mask = checks.eps(named["eps"]), named["residual"], named["mask"]
    if activation is None and residual is None and mask is None:
        return PLAIN
    name, named["slope"] = checks.activation(activation)
    return Fusion(name, residual is not None, mask is not None)


def normalize(
    named: dict[str, Any],
    channel_axis: ChannelAxis,
    activation: Activation,
    plain: Operation = operations.FORWARD,
    keep_stats: bool = True,
    unbiased: bool = True,
) -> tuple[Array, Any, int]:
    """The forward pass on the arguments of `batch_norm`, and how many values a channel had."""
    if (named["running_mean"] is None) != (named["running_var"] is None):
        raise ValueError("running_mean and running_var go together: pass both, or neither")
    added, axes = _fusion_of(named, activation), checks.channel_axis(channel_axis)
    named["decay"], named["ddof"] = checks.decay(named["decay"]), float(unbiased)
    if named["renorm"] is not None or named["ghost"] is not None:
        added = passes.with_family(added, named)
    operation = fused(plain, added)
    if not (keep_stats or added.has_ghosts):
        operation = operations.without_results(operation)
    found, view = engine.run_and_view(operation, named, axes)
    if added.has_ghosts:
        passes.pool(passes.over_ghosts, plain, added, named, found)

    count = view.count
    if added.has_mask and placement.is_on_host(found["mask"]):  # or counting would have to wait
        count = int(np.count_nonzero(found["mask"]))
    if count == 1 or (view.ghosts[0] > 1 and view.ghosts[1] * view.sizes[2] == 1):
        message = "x has one value per channel, so the result is beta whatever x holds"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    y, out = found.pop("y"), named["out"]
    stats = keep_stats and Stats(
        found, view.channel_axes, named["eps"], named.get("slope", 0.01), added
    )
    return y if out is None else out, stats, count


def _add_stats(named: dict[str, Any], stats: Stats) -> Fusion:
    """Add what the forward pass left to the arguments of a gradient function."""
    residual = named["residual"]
    if not isinstance(stats, Stats):
        raise TypeError(f"stats must come from batch_norm_forward, not be {type(stats).__name__}")
    if stats._fusion.has_residual and residual is None:
        raise ValueError("residual is missing: pass the one that the forward pass had")
    if residual is not None and not stats._fusion.has_residual:
        raise ValueError("residual must be None, since the forward pass had none")
    named.update(stats._kept)
    named["mean"], named["r"] = stats.mean, stats.inv_std
    return stats._fusion


def _second_order(
    named: dict[str, Any], mode: passes.Mode, added: Fusion, axes: int | Axes | None
) -> dict[str, Array]:
    if named["ggresidual"] is not None and not added.has_residual:
        raise ValueError("ggresidual must be None, since there is no residual")
    return passes.second_order(functools.partial(engine.run, axes=axes), mode, added, named)


def batch_norm_backward(
    gy: Array | None,
    x: Array,
    gamma: Array | None,
    stats: Stats,
    *,
    residual: Array | None = None,
    out: Array | None = None,
    **refused: Never,
) -> Gradients:
    """The gradients of `sum(y * gy)`, where `y, stats = batch_norm_forward(x, gamma, ...)`.

    Args:
        residual: The forward pass's, if it had one. Its gradient is the result's `.residual`.
        out: Where to put the gradient of x. It may be gy.
    """
    if refused:
        checks.refuse_keywords("batch_norm_backward", refused)
    named = {"x": x, "gy": gy, "gamma": gamma, "residual": residual, "out": out}
    added = _add_stats(named, stats)
    found = engine.run(fused(operations.BACKWARD, added), named, stats.channel_axis)
    if added.has_ghosts:
        passes.add_up(passes.over_ghosts, found, "ggamma", "gbeta")
    gradients = Gradients(found["gx"] if out is None else out, found["ggamma"], found["gbeta"])
    if added.has_residual:
        gradients.residual = found["gresidual"]
    return gradients


def batch_norm_double_backward(
    ggx: Array | None,
    gggamma: Array | None,
    ggbeta: Array | None,
    gy: Array | None,
    x: Array,
    gamma: Array | None,
    stats: Stats,
    *,
    residual: Array | None = None,
    ggresidual: Array | None = None,
    **refused: Never,
) -> SecondOrderGradients:
    """The gradients of `sum(gx * ggx) + sum(ggamma * gggamma) + sum(gbeta * ggbeta)`,
    where `gx, ggamma, gbeta = batch_norm_backward(gy, x, gamma, stats)`.

    Args:
        residual: The forward pass's, if it had one.
        ggresidual: The cotangent of the residual's gradient.
    """
    if refused:
        checks.refuse_keywords("batch_norm_double_backward", refused)
    named = {
        "x": x, "gy": gy, "gamma": gamma, "residual": residual,
        "ggx": ggx, "gggamma": gggamma, "ggbeta": ggbeta, "ggresidual": ggresidual,
    }  # fmt: skip
    found = _second_order(named, passes.TRAINING, _add_stats(named, stats), stats.channel_axis)
    gradients = SecondOrderGradients(found["gx2"], found["ggamma2"], found["ggy2"])
    gradients.beta, gradients.residual = found["gbeta2"], None if residual is None else found["q"]
    return gradients


def fixed_batch_norm(
    x: Array,
    gamma: Array | None,
    beta: Array | None,
    mean: Array,
    var: Array,
    *,
    channel_axis: ChannelAxis = None,
    eps: float = 1e-5,
    activation: Activation = None,
    residual: Array | None = None,
    mask: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Normalize each channel of x by a given mean and variance, then scale and shift it.

    The other arguments are as in `batch_norm`.

    >>> import numpy as np
    >>> fixed_batch_norm(np.array([[7.0]]), None, None, [1.0], [4.0], eps=0)
    array([[3.]])
    """
    named = {
        "x": x, "gamma": gamma, "beta": beta, "mean": mean, "var": var, "eps": eps,
        "residual": residual, "mask": mask, "out": out,
    }  # fmt: skip
    added, axes = _fusion_of(named, activation), checks.channel_axis(channel_axis)
    y = engine.run(fused(operations.FIXED_FORWARD, added), named, axes)["y"]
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
    beta: Array | None = None,
    activation: Activation = None,
    residual: Array | None = None,
    mask: Array | None = None,
    out: Array | None = None,
) -> FixedGradients:
    """The gradients of `sum(y * gy)`, where `y = fixed_batch_norm(x, gamma, beta, mean, var)`.

    Pass the forward pass's options again, and with an activation its beta too. `out` takes the
    gradient of x, and may be gy.
    """
    named = {
        "x": x, "gamma": gamma, "beta": beta, "mean": mean, "var": var, "eps": eps,
        "residual": residual, "mask": mask, "gy": gy, "out": out,
    }  # fmt: skip
    added, axes = _fusion_of(named, activation), checks.channel_axis(channel_axis)
    found = engine.run(fused(operations.FIXED_BACKWARD, added), named, axes)
    others = found["ggamma"], found["gbeta"], found["gmean"], found["gvar"]
    gradients = FixedGradients(found["gx"] if out is None else out, *others)
    if added.has_residual:
        gradients.residual = found["gresidual"]
    return gradients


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
    beta: Array | None = None,
    activation: Activation = None,
    residual: Array | None = None,
    ggresidual: Array | None = None,
    mask: Array | None = None,
) -> FixedSecondOrderGradients:
    """The gradients of `fixed_batch_norm_backward`'s results, given a cotangent for each.

    `ggx` goes with the gradient of x, `gggamma` with that of gamma, and so on. The other arguments
    are that call's.
    """
    named = {
        "x": x, "gamma": gamma, "beta": beta, "mean": mean, "var": var, "eps": eps,
        "residual": residual, "mask": mask, "gy": gy, "ggx": ggx, "ggresidual": ggresidual,
        "gggamma": gggamma, "ggbeta": ggbeta, "ggmean": ggmean, "ggvar": ggvar,
    }  # fmt: skip
    added, axes = _fusion_of(named, activation), checks.channel_axis(channel_axis)
    found = _second_order(named, passes.FIXED, added, axes)
    others = found["ggamma2"], found["gmean2"], found["gvar2"]
    gradients = FixedSecondOrderGradients(found["gx2"], *others, found["ggy2"])
    gradients.beta, gradients.residual = found["gbeta2"], None if residual is None else found["q"]
    return gradients


def moments(x: Array, *, channel_axis: ChannelAxis = 1, mask: Array | None = None) -> Moments:
    """The count, mean and variance of each channel, to `merge` with those of other batches.

    `mask` is as in `batch_norm`. On a GPU, counting its positions waits for the device.

    >>> import numpy as np
    >>> both = moments(np.array([[0.0]])).merge(moments(np.array([[2.0], [4.0]])))
    >>> both.count, both.mean
    (3, array([2.]))
    """
    operation = fused(operations.MOMENTS, Fusion(has_mask=mask is not None))
    axes = checks.channel_axis(channel_axis)
    found, view = engine.run_and_view(operation, {"x": x, "mask": mask}, axes)
    count = view.count if mask is None else placement.to_numpy("m", found["m"]).max(initial=0)
    return Moments(int(count), found["mean"], found["var"], _residual=found["remainder"])
