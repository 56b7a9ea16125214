"""Reading the calls that pool, resize or pad."""

from ..._folding.algebra import FoldError
from ..._folding.rules import Resample, Shape
from .calls import REDUCTIONS, Call, fixed
from .modules import POOLS


def resample_of(
    call: Call, before: tuple[int, ...], after: tuple[int, ...], padding_varies: bool
) -> Resample | None:
    """Return the role of a call whose input has the shape `before`, and its output `after`."""
    function, given = call.function, call.arguments
    if function == "interpolate":  # in every mode, the weights add up to one
        return Resample.of(range(2, len(before)), before)
    if function == "pad" and isinstance(given.get("pad"), list | tuple):
        return _pad(call, before)
    if function in POOLS:
        counts_zeros = function.startswith("avg") and given.get("count_include_pad", True)
        zeros = counts_zeros and (padding_varies or any(fixed(given.get("padding", 0))))
        return Resample.of(
            range(-int(function[-2]), 0),
            before,
            maximum="max" in function,
            zeros=bool(zeros or given.get("divisor_override")),
        )
    if function in REDUCTIONS and (axes := given.get("dim", given.get("axis"))) not in (
        None,
        (),
        [],
    ):
        return Resample.of(
            fixed(axes),
            before,
            maximum=function == "amax",
            zeros=function == "sum",
            drops_axes=len(after) < len(before),
        )
    return None


def _pad(call: Call, shape: Shape) -> Resample:
    """The amounts are not read: where one is zero for the example, it need not be for others."""
    given = call.arguments
    is_constant = given.get("mode", "constant") == "constant"
    if is_constant and given.get("value") not in (None, 0):
        raise FoldError("it pads with a constant other than zero")
    return Resample.of(range(-(len(given["pad"]) // 2), 0), shape, zeros=is_constant)
