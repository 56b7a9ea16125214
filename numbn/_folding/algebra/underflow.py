"""Refusing a fold whose weights underflow, where that would show in the layer's output.

`taps` is the old weight, viewed by `Layout._by_group`.
"""

from typing import Any

import numpy as np

from ..._common import finfo
from .channels import per_input, per_output
from .errors import FoldError
from .floats import Array
from .layout import Layout
from .scale_shift import ScaleShift


def check_scaled_outputs(taps: Array, norm: ScaleShift, outputs: tuple[int, ...]) -> None:
    """Check the scale of a `norm` that follows the layer."""
    if taps.dtype.type is not np.float16:
        return
    largest = _largest(taps, channel_axis=1).ravel()
    input_size: Array | float = 1.0
    if norm._input_size is not None:  # that of the layer's outputs: divide the weights out
        input_size = per_output(norm._input_size, outputs) / np.where(largest, largest, np.inf)
    _check_float16_keeps(largest * np.abs(per_output(norm.scale, outputs)), input_size)


def check_scaled_inputs(taps: Array, norm: ScaleShift, layout: Layout, flatten: str | None) -> None:
    """Check the scale of a `norm` that feeds the layer."""
    if taps.dtype.type is not np.float16:
        return
    scale, size = per_input(norm.scale, taps, layout, flatten), norm._input_size
    input_size = 1.0 if size is None else per_input(size, taps, layout, flatten)
    _check_float16_keeps(_largest(taps, channel_axis=2) * np.abs(scale), input_size)


def check_shift(weight: Array, norm: ScaleShift, shift: Array) -> None:
    """Refuse a partial fold whose tiny scale leaves too large a `shift` behind.

    That shift magnifies what the weight loses to underflow. The loss must stay below the rounding
    error of the old weight times the old shift.
    """
    largest_weight, old_shift, new_shift = (
        float(np.abs(values).max()) for values in (weight, norm.shift, shift)
    )
    rounding = float(finfo(weight.dtype).eps) * largest_weight * old_shift
    if 0 < rounding < _underflow_error(weight.dtype) * new_shift:
        raise FoldError(
            f"the scale is too small to move without the shift: the weight would vanish in "
            f"{weight.dtype.name}"
        )


def _check_float16_keeps(largest: Array, input_size: Array | float) -> None:
    """Refuse if underflow costs a channel more than rounding costs the strongest channel.

    `largest` is each channel's largest folded weight, and `input_size` how large the values are
    that it multiplies. So a channel that a tiny gamma has switched off may vanish, but not one
    whose weights are tiny because its inputs are huge. The other types have range to spare.
    """
    lost = np.minimum(largest, _underflow_error(np.dtype(np.float16))) * input_size
    rounding = float(np.finfo(np.float16).eps) * (largest * input_size).max()
    if count := np.count_nonzero(lost > rounding):
        raise FoldError(
            f"the folded weight underflows in float16, in {count} of {lost.size} channels: "
            "convert the layer to float32 first"
        )


def _largest(taps: Array, channel_axis: int) -> Array:
    """Return the largest magnitude in each output or input channel, as (group, output, input)."""
    others = tuple(axis for axis in range(1, taps.ndim) if axis != channel_axis)
    largest = np.maximum(taps.max(others, keepdims=True), -taps.min(others, keepdims=True))
    return largest.reshape(largest.shape[:3]).astype(np.float64)


def _underflow_error(dtype: np.dtype[Any]) -> float:
    """Return the most that `rounded` loses of a number below the normal range."""
    if dtype.type is np.float32:  # flushed to zero
        return float(finfo(dtype).smallest_normal)
    return float(finfo(dtype).smallest_subnormal) / 2
