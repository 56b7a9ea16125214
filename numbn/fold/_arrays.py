"""The algebra of folding. With a layer W·x + b and a norm s·x + t:

layer → norm    s·(W·x + b) + t  =  (s·W)·x + (s·b + t)
norm → layer    W·(s·x + t) + b  =  (W·s)·x + (W·t + b)
scale alone     W·relu(s·x + t)  =  (W·s)·relu(x + t/s)    if s > 0
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .._float_types import finfo
from ._errors import FoldError
from ._floats import Array, as_floats, multiply, rounded, underflow_error
from ._layout import Layout
from ._scale_shift import ScaleShift

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = PerAxis | Sequence[Sequence[int]] | str

FLATTEN_ORDERS = ("channels_first", "channels_last")
_ACTIVATIONS = (None, "relu", "relu6")


def into_previous(
    weight: ArrayLike, bias: ArrayLike | None, norm: ScaleShift, layout: Layout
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
    scale, shift = _per_output(norm.scale, outputs), _per_output(norm.shift, outputs)

    taps = layout._by_group(weight)
    if weight.dtype.type is np.float16:
        largest = _largest(taps, channel_axis=1).ravel()
        input_size: Array | float = 1.0
        if norm._input_size is not None:  # that of the layer's outputs: divide the weights out
            input_size = _per_output(norm._input_size, outputs) / np.where(largest, largest, np.inf)
        _check_float16_keeps(largest * np.abs(scale), input_size)

    with np.errstate(all="ignore"):  # rounding refuses an overflow
        new_bias = scale * bias.astype(np.float64).ravel() + shift
    return (
        _scaled(weight, scale.reshape(len(taps), -1, 1), layout),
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
    taps = _by_input(weight, norm, layout)
    shift = _per_input(norm.shift, taps, layout, flatten)
    if layout.kind != "affine":
        _check_same_taps_everywhere(layout.kind, taps.shape[3:], padding, stride, dilation)

    with np.errstate(all="ignore"):
        response = np.einsum(taps, range(taps.ndim), shift[:, 0], [0, 2], [0, 1], dtype=np.float64)
        new_bias = response.reshape(bias.shape) + bias.astype(np.float64)
    return _inputs_scaled(weight, norm, layout, flatten), rounded(new_bias, bias.dtype, "bias")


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
    _check_shift_magnifies_no_underflow(weight, norm, shift)
    return new_weight, shift, cap


def _check_float16_keeps(largest: Array, input_size: Array | float) -> None:
    """Refuse if underflow costs a channel more than rounding costs the strongest channel.

    `largest` is each channel's largest folded weight, and `input_size` how large the values are
    that it multiplies. So a channel that a tiny gamma has switched off may vanish, but not one
    whose weights are tiny because its inputs are huge. The other types have range to spare.
    """
    lost = np.minimum(largest, underflow_error(np.dtype(np.float16))) * input_size
    rounding = float(np.finfo(np.float16).eps) * (largest * input_size).max()
    if count := np.count_nonzero(lost > rounding):
        raise FoldError(
            f"the folded weight underflows in float16, in {count} of {lost.size} channels: "
            "convert the layer to float32 first"
        )


def _check_shift_magnifies_no_underflow(weight: Array, norm: ScaleShift, shift: Array) -> None:
    """A tiny scale leaves a huge `shift`, which magnifies what the weight loses to underflow.

    That must stay below the rounding error of the old weight times the old shift.
    """
    largest_weight, old_shift, new_shift = (
        float(np.abs(values).max()) for values in (weight, norm.shift, shift)
    )
    rounding = float(finfo(weight.dtype).eps) * largest_weight * old_shift
    if 0 < rounding < underflow_error(weight.dtype) * new_shift:
        raise FoldError(
            f"the scale is too small to move without the shift: the weight would vanish in "
            f"{weight.dtype.name}"
        )


def _as_weight(weight: ArrayLike) -> Array:
    return np.asarray(as_floats(weight, "weight"), order="C")


def _as_bias(bias: ArrayLike | None, outputs: tuple[int, ...], weight: Array) -> Array:
    if bias is None:
        return np.zeros(outputs, weight.dtype)
    bias = as_floats(bias, "bias")
    if bias.size != math.prod(outputs):
        raise FoldError(f"the bias has shape {bias.shape}, but the layer's outputs have {outputs}")
    return bias


def _scaled(weight: Array, scale: Array, layout: Layout) -> Array:
    """Return `weight` times a `scale` that broadcasts over (group, output, input)."""
    result = np.empty_like(weight)
    source, target = (layout._by_group(array, len(scale)) for array in (weight, result))
    multiply(source, np.expand_dims(scale, tuple(range(3, source.ndim))), out=target)
    return result


def _inputs_scaled(weight: Array, norm: ScaleShift, layout: Layout, flatten: str | None) -> Array:
    """Return the weight of the layer after `norm`, with the norm's scale inside."""
    taps = _by_input(weight, norm, layout)
    scale = _per_input(norm.scale, taps, layout, flatten)
    if weight.dtype.type is np.float16:
        size = norm._input_size
        input_size = 1.0 if size is None else _per_input(size, taps, layout, flatten)
        _check_float16_keeps(_largest(taps, channel_axis=2) * np.abs(scale), input_size)
    return _scaled(weight, scale, layout)


def _largest(taps: Array, channel_axis: int) -> Array:
    """Return the largest magnitude in each output or input channel, as (group, output, input)."""
    others = tuple(axis for axis in range(1, taps.ndim) if axis != channel_axis)
    largest = np.abs(taps).max(others, keepdims=True)
    return largest.reshape(largest.shape[:3]).astype(np.float64)


def _by_input(weight: Array, norm: ScaleShift, layout: Layout) -> Array:
    """View by group the weight of a layer that reads the channels of `norm`."""
    return layout._by_group(weight, norm.scale.size)


def _per_output(values: Array, outputs: tuple[int, ...]) -> Array:
    """Return one of a norm's `values` for each output of a layer, in a row."""
    shape = _without_ones(values.shape)
    if values.ndim == 0:
        return np.full(math.prod(outputs), values)
    if shape == _without_ones(outputs) or shape == (math.prod(outputs),):
        return values.ravel()
    if len(outputs) == 1:
        raise FoldError(
            f"the layer has {outputs[0]} output channels, but the norm has {_count(values)}"
        )

    # The norm covers some of several output axes. Its shape must tell which.
    spare = values.ndim - len(outputs)
    if spare >= 0 and math.prod(values.shape[:spare]) == 1:
        aligned = values.reshape(values.shape[spare:])
        if all(aligned.shape[axis] in (1, size) for axis, size in enumerate(outputs)):
            return np.broadcast_to(aligned, outputs).ravel()
    elif values.ndim == 1 and outputs.count(values.size) == 1:
        aligned = values.reshape([size if size == values.size else 1 for size in outputs])
        return np.broadcast_to(aligned, outputs).ravel()
    raise FoldError(
        f"a norm of shape {values.shape} does not line up with outputs of shape {outputs}: give "
        "it their axes, with length 1 where it is shared"
    )


def _per_input(values: Array, taps: Array, layout: Layout, flatten: str | None) -> Array:
    """Return one of a norm's `values` for each input of a layer, as (group, 1, input in group)."""
    if flatten not in (None, *FLATTEN_ORDERS):
        raise FoldError(f"flatten must be 'channels_first' or 'channels_last', got {flatten!r}")
    groups, _, width = taps.shape[:3]
    positions, rest = divmod(groups * width, max(values.size, 1))
    if layout.kind == "affine":
        fits = values.size > 0 and not rest
    else:
        fits = values.ndim == 0 or _without_ones(values.shape) == _without_ones((groups * width,))
    if not fits:
        raise FoldError(
            f"the layer has {groups * width} input channels, but the norm has {_count(values)}"
        )
    if positions > 1 and values.size > 1 and flatten is None:
        raise FoldError(
            f"the layer has {width} inputs, but the norm has {_count(values)}: if a flatten lies "
            "between them, set flatten to 'channels_first' or 'channels_last'"
        )
    spread = np.tile if flatten == "channels_last" else np.repeat
    return spread(values.ravel(), positions).reshape(groups, 1, width)


def _check_same_taps_everywhere(
    kind: str, kernel: tuple[int, ...], padding: Padding | None, stride: PerAxis, dilation: PerAxis
) -> None:
    if padding is None:
        raise FoldError(f"folding into the next {kind} is exact only for some paddings: state it")
    reach = _per_axis(dilation, "dilation", kernel, least=1) * (np.array(kernel)[:, None] - 1)
    strides = _per_axis(stride, "stride", kernel, least=1)
    if isinstance(padding, str) and padding.lower() in ("valid", "same"):
        pads = reach / 2 * (padding.lower() == "same")
    else:
        pads = _per_axis(padding, "padding", kernel, least=None)

    if kind != "deconv" and (pads > 0).any():
        problem = "the zeros that pad its input would not be shifted"
    elif kind == "deconv" and (strides != 1).any():
        problem = "with a stride, its outputs see different taps"
    elif kind == "deconv" and (pads < reach).any():
        problem = "with padding below k - 1, its borders see fewer taps"
    else:
        return
    raise FoldError(
        f"the shift cannot move into this {kind}: {problem}. scale_into_next moves the scale alone"
    )


def _per_axis(value: Padding, name: str, kernel: tuple[int, ...], least: int | None) -> Array:
    """Return a setting of a convolution as (kernel axis, side)."""
    misfit = FoldError(f"{name} {value!r} does not fit a kernel of shape {kernel}")
    try:
        array = np.asarray(value)
        array = np.broadcast_to(array[:, None] if array.ndim == 1 else array, (len(kernel), 2))
    except ValueError:
        raise misfit from None
    if array.dtype.kind not in "iu" or (least is not None and (array < least).any()):
        raise misfit
    return array


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def _count(values: Array) -> str:
    return str(values.size) if len(_without_ones(values.shape)) < 2 else f"shape {values.shape}"
