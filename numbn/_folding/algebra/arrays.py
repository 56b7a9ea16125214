"""The algebra of folding. With a layer W·x + b and a norm s·x + t:

layer → norm    s·(W·x + b) + t  =  (s·W)·x + (s·b + t)
norm → layer    W·(s·x + t) + b  =  (W·s)·x + (W·t + b)
scale alone     W·relu(s·x + t)  =  (W·s)·relu(x + t/s)    if s > 0

In this package, `taps` is a weight viewed as (group, output in group, input in group, *kernel).
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from .cancellation import check_cancellation
from .channels import per_input, per_output
from .errors import FoldError
from .floats import Array, as_floats, multiply, rounded
from .geometry import Padding, PerAxis, check_same_taps_everywhere
from .layout import Layout
from .scale_shift import ScaleShift
from .underflow import check_scaled_inputs, check_scaled_outputs, check_shift

_ACTIVATIONS = (None, "relu", "relu6")


def into_previous(
    weight: ArrayLike,
    bias: ArrayLike | None,
    norm: ScaleShift,
    layout: Layout,
    *,
    _overwrite: bool = False,
) -> tuple[Array, Array]:
    """Fold `norm` into the layer that feeds it, and return the new weight and bias.

    This is always exact. `bias` is None if the layer has none.

    >>> into_previous([[1.0], [1.0]], None, ScaleShift([2, 3], [4, 5]), Layout("affine", "oi"))
    (array([[2.],
           [3.]]), array([4., 5.]))
    """
    weight = _as_weight(weight)
    outputs = layout._output_shape(weight)
    bias = _as_bias(bias, outputs, weight)
    scale, shift = per_output(norm.scale, outputs), per_output(norm.shift, outputs)

    taps = layout._by_group(weight)
    check_scaled_outputs(taps, norm, outputs)

    with np.errstate(all="ignore"):  # rounding refuses an overflow
        new_bias = scale * bias.astype(np.float64).ravel() + shift
    return (
        _scaled(weight, scale.reshape(len(taps), -1, 1), layout, _overwrite),
        rounded(new_bias.reshape(bias.shape), bias.dtype, "bias"),
    )


def into_next(
    weight: ArrayLike,
    bias: ArrayLike | None,
    norm: ScaleShift,
    layout: Layout,
    *,
    padding: Padding | None = None,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    flatten: str | None = None,
    _overwrite: bool = False,
) -> tuple[Array, Array]:
    """Fold `norm` into the layer that it feeds, and return the new weight and bias.

    The shift fits into a bias only if every output position sees the same taps. So this takes
    affine layers, unpadded convolutions, and deconvolutions of stride 1 whose padding is at least
    dilation·(k − 1). It refuses the rest, for which there is `scale_into_next`.

    `padding` is required for every convolution: a number, one per kernel axis, a (before, after)
    pair per axis, "valid" or "same". Subtract a deconvolution's output padding from its "after".
    If the norm's output is flattened on its way to an affine layer, `flatten` says whether it was
    "channels_first" or "channels_last".
    """
    weight = _as_weight(weight)
    bias = _as_bias(bias, layout._output_shape(weight), weight)
    taps = layout._by_group(weight, norm.scale.size)
    shift = per_input(norm.shift, taps, layout, flatten)
    if layout.kind != "affine":
        check_same_taps_everywhere(layout.kind, taps.shape[3:], padding, stride, dilation)

    with np.errstate(all="ignore"):
        response = np.einsum(taps, range(taps.ndim), shift[:, 0], [0, 2], [0, 1], dtype=np.float64)
        new_bias = response.reshape(bias.shape) + bias.astype(np.float64)
    new_weight = _inputs_scaled(weight, norm, layout, flatten, _overwrite)
    return new_weight, rounded(new_bias, bias.dtype, "bias")


def scale_into_next(
    weight: ArrayLike,
    norm: ScaleShift,
    layout: Layout,
    *,
    activation: str | None = None,
    flatten: str | None = None,
) -> tuple[Array, Array, Array | None]:
    """Move the scale of `norm` alone into the next layer, through any padding and `activation`.

    Returns the new weight, a shift and a cap. The caller then computes
    `layer(min(activation(x + shift), cap))` with the old bias. "relu6" has become "relu" there,
    with a cap of 6/scale; for "relu" and None the cap is None. Shift and cap have the norm's shape
    and the weight's type. `flatten` is as in `into_next`.

    No scale may be zero, and with an activation all must be positive.
    """
    if activation not in _ACTIVATIONS:
        raise FoldError(f"activation must be None, 'relu' or 'relu6', got {activation!r}")
    weight = _as_weight(weight)
    new_weight = _inputs_scaled(weight, norm, layout, flatten)
    if count := np.count_nonzero(norm.scale == 0):
        raise FoldError(
            f"the scale is zero in {count} of {norm.scale.size} channels, so it cannot move "
            "without the shift"
        )
    if activation and (count := np.count_nonzero(norm.scale < 0)):
        raise FoldError(
            f"the scale is negative in {count} of {norm.scale.size} channels, so it cannot move "
            f"through {activation}"
        )

    with np.errstate(all="ignore"):
        shift = rounded(norm.shift / norm.scale, weight.dtype, "shift")
        cap = rounded(6 / norm.scale, weight.dtype, "cap") if activation == "relu6" else None
    check_shift(weight, norm, shift)
    return new_weight, shift, cap


def _as_weight(weight: ArrayLike) -> Array:
    return np.asarray(as_floats(weight, "weight"), order="C")


def _as_bias(bias: ArrayLike | None, outputs: tuple[int, ...], weight: Array) -> Array:
    if bias is None:
        return np.zeros(outputs, weight.dtype)
    bias = as_floats(bias, "bias")
    if bias.size != math.prod(outputs):
        raise FoldError(f"the bias has shape {bias.shape}, but the layer's outputs have {outputs}")
    return bias


def _scaled(weight: Array, scale: Array, layout: Layout, overwrite: bool) -> Array:
    """Return `weight` times a `scale` that broadcasts over (group, output, input).

    With `overwrite` the weight changes in place, for a caller that has just read it from a file.
    """
    result = weight if overwrite else np.empty_like(weight)
    source, target = (layout._by_group(array, len(scale)) for array in (weight, result))
    multiply(source, np.expand_dims(scale, tuple(range(3, source.ndim))), out=target)
    return result


def _inputs_scaled(
    weight: Array, norm: ScaleShift, layout: Layout, flatten: str | None, overwrite: bool = False
) -> Array:
    """Return the weight of the layer after `norm`, with the norm's scale inside."""
    taps = layout._by_group(weight, norm.scale.size)
    scale = per_input(norm.scale, taps, layout, flatten)
    check_scaled_inputs(taps, norm, layout, flatten)
    check_cancellation(taps, norm, layout, flatten)
    return _scaled(weight, scale, layout, overwrite)
