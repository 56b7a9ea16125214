"""The float types of weights: compute in float64, round once, refuse what does not fit."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._common import finfo, is_float
from .errors import FoldError

Array: TypeAlias = NDArray[Any]

_SMALLEST_FLOAT32 = np.finfo(np.float32).smallest_normal
_BLOCK = 1 << 15  # elements: the float64 temporaries of a block stay in the cache


def as_floats(values: ArrayLike, what: str) -> Array:
    """Return `values` as an array, if it has one of the four types that can be folded."""
    array = np.asarray(values)
    if not is_float(array.dtype):
        raise FoldError(
            f"the {what} is {array.dtype.name}: only float16, bfloat16, float32 and float64 can "
            "be folded, so fold before quantizing"
        )
    return array


def rounded(values: ArrayLike, dtype: np.dtype[Any], what: str) -> Array:
    """Round float64 `values` to `dtype` in one step, with float32 subnormals flushed to zero."""
    with np.errstate(all="ignore"):
        result = np.array(_nearest(values, dtype) if dtype.name == "bfloat16" else values, dtype)
        _check_and_flush(result, what)
    return result


def _check_and_flush(result: Array, what: str) -> None:
    """Refuse a result that is not finite, and set its float32 subnormals to zero."""
    magnitude = np.abs(result)
    if not np.isfinite(magnitude.max(initial=0)):
        raise FoldError(f"the folded {what} is not finite in {result.dtype.name}")
    if result.dtype.type is np.float32 and magnitude.min(initial=1) < _SMALLEST_FLOAT32:
        result[magnitude < _SMALLEST_FLOAT32] = 0


def multiply(weight: Array, scale: Array, *, out: Array) -> None:
    """Write the rounded `weight · scale` to `out`, with no float64 copy of the whole weight."""
    in_blocks: Any = {"flags": ["external_loop", "buffered"], "buffersize": _BLOCK}
    with np.errstate(all="ignore"):
        if out.dtype.name == "bfloat16":
            modes: Any = [["readonly"], ["readonly"], ["writeonly"]]
            with np.nditer([weight, scale, out], op_flags=modes, **in_blocks) as blocks:
                for weights, scales, results in blocks:
                    results[...] = rounded(weights * scales, out.dtype, "weight")
            return
        np.multiply(weight, scale, out=out, dtype=np.float64)  # NumPy's own casts round once
        with np.nditer(out, op_flags=["readwrite"], **in_blocks) as blocks:
            for block in blocks:
                _check_and_flush(block, "weight")  # type: ignore[arg-type]


def _nearest(values: ArrayLike, bfloat16: np.dtype[Any]) -> Array:
    # ml_dtypes casts through float32, which rounds twice. After this the cast is exact.
    info = finfo(bfloat16)
    _, exponent = np.frexp(values)
    spacing = np.ldexp(1.0, np.maximum(exponent - 1, info.minexp) - info.nmant)
    return np.rint(values / spacing) * spacing
