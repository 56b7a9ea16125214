"""The paddings and strides under which a convolution turns a shift of its input into a bias."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from .errors import FoldError, ShiftError
from .floats import Array

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = PerAxis | Sequence[Sequence[int]] | str


def check_same_taps_everywhere(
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
    raise ShiftError(f"the shift cannot move into this {kind}: {problem}")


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
    return array.astype(np.float64)  # products of integers could wrap around
