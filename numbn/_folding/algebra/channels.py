"""Which of a norm's channels belongs to each input or output of a layer."""

import math

import numpy as np

from .errors import FoldError
from .floats import Array
from .layout import Layout

FLATTEN_ORDERS = ("channels_first", "channels_last")


def per_output(values: Array, outputs: tuple[int, ...]) -> Array:
    """Spread a norm's per-channel `values` over a layer's outputs, as a flat vector."""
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


def per_input(values: Array, taps: Array, layout: Layout, flatten: str | None) -> Array:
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


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def _count(values: Array) -> str:
    return str(values.size) if len(_without_ones(values.shape)) < 2 else f"shape {values.shape}"
