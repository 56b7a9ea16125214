"""The float types of weights: compute in float64, round once, refuse what does not fit."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._errors import FoldError

Array: TypeAlias = NDArray[Any]

_FLOATS = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
_BLOCK = 1 << 15  # elements: the float64 temporaries of a block stay in the cache


def as_floats(values: ArrayLike, what: str) -> Array:
    """Return `values` as an array, if it has one of the four types that can be folded."""
    array = np.asarray(values)
    if array.dtype.type not in _FLOATS:
        raise FoldError(
            f"the {what} is {array.dtype.name}: only float16, bfloat16, float32 and float64 can "
            "be folded, so fold before quantizing"
        )
    return array


def rounded(values: ArrayLike, dtype: np.dtype[Any], what: str) -> Array:
    """Round float64 `values` to `dtype` in one step, with float32 subnormals flushed to zero."""
    with np.errstate(all="ignore"):
        if dtype.type is ml_dtypes.bfloat16:
            values = _nearest_bfloat16(values)
        result = np.array(values, dtype)
        magnitude = np.abs(result)
        if not np.isfinite(magnitude.max(initial=0)):
            raise FoldError(f"the folded {what} is not finite in {dtype.name}")
    if dtype.type is np.float32:
        result[magnitude < np.finfo(np.float32).smallest_normal] = 0
    return result


def underflow_error(dtype: np.dtype[Any]) -> float:
    """Return the most that `rounded` loses of a number below the normal range."""
    info = ml_dtypes.finfo(dtype)
    return (
        float(info.smallest_normal) if dtype == np.float32 else float(info.smallest_subnormal) / 2
    )


def multiply(weight: Array, scale: Array, *, out: Array) -> None:
    """Write the rounded `weight · scale` to `out`, with no float64 copy of the whole weight."""
    blocks = np.nditer(
        [weight, scale, out],
        flags=["external_loop", "buffered"],
        op_flags=[["readonly"], ["readonly"], ["writeonly"]],
        op_dtypes=[np.float64, np.float64, out.dtype],
        buffersize=_BLOCK,
    )
    with blocks, np.errstate(all="ignore"):
        for weights, scales, results in blocks:
            results[...] = rounded(weights * scales, out.dtype, "weight")


def _nearest_bfloat16(values: ArrayLike) -> Array:
    # ml_dtypes casts through float32, which rounds twice. After this the cast is exact.
    info = ml_dtypes.finfo(ml_dtypes.bfloat16)
    _, exponent = np.frexp(values)
    spacing = np.ldexp(1.0, np.maximum(exponent - 1, info.minexp) - info.nmant)
    return np.rint(values / spacing) * spacing
