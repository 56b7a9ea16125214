"""Reading the calls that reshape, transpose, pool, resize or pad.

A shape here has only the lengths that are the same for every input, and None for the others.
"""

import math
import operator
from typing import Any

from torch import fx, nn

from ..._folding.algebra import FoldError
from ..._folding.rules import Rearrange, Resample, Reshape, Role, Shape
from .calls import REDUCTIONS, RESHAPES, NodeCall, call_of, fixed, names_in
from .modules import POOLS, is_norm

Lengths = tuple[int | None, ...]


def movement_of(source: fx.Node, call: NodeCall, shape: Shape) -> tuple[Role | None, Shape]:
    """Return the role of a call whose input has this `shape`, and what it fixes of its output."""
    function, given = call.function, call.arguments
    if function in ("view", "reshape"):
        sizes = _sizes(source)
        return Reshape(), None if sizes is None else _lengths(sizes)
    if shape is None:
        return Reshape() if function in RESHAPES else None, None
    try:
        if function in RESHAPES:
            return _reshape(call, shape)
        if function in ("permute", "transpose"):
            return _transpose(source, call, len(shape)), None
    except IndexError:
        raise FoldError("it names an axis that the example's input does not have") from None
    if function == "interpolate":  # in every mode, the weights add up to one
        return Resample.of(range(2, len(shape)), shape), None
    if function == "pad" and isinstance(given.get("pad"), tuple):
        return _pad(call, shape), None
    if function in POOLS:
        return _pool(call, shape)
    if function in REDUCTIONS and given.get("dim", given.get("axis")) not in (None, ()):
        return _reduction(call, shape)
    return None, None


def matrix_of(source: fx.Node, call: NodeCall, shape: Shape, model: nn.Module) -> Shape:
    """Return a shape that can stand for all inputs of a call that flattens each sample into a row.

    Where a layer or a norm takes the rows, it fixes their length. If the channels come first in a
    row, that is enough to tell where each lies, whatever the heights and widths are.
    """
    given = call.arguments
    if call.function == "flatten":
        is_flatten = (given.get("start_dim"), given.get("end_dim", -1)) == (1, -1)
    else:
        sizes = _sizes(source) if call.function in ("view", "reshape") else None
        is_flatten = sizes is not None and len(sizes) == 2 and _is_batch(sizes[0], given["input"])
    if not is_flatten or shape is None or len(shape) < 3 or not shape[1] or any(shape[2:]):
        return None
    width = _row_length(source, model)
    if width is None or width % shape[1]:
        return None
    return (*shape[:2], width // shape[1], *[1] * (len(shape) - 3))


def _row_length(node: fx.Node, model: nn.Module) -> int | None:
    """Return the length of the rows that the module after `node` takes."""
    while len(node.users) == 1:
        (node,) = node.users
        module: Any = model.get_submodule(str(node.target)) if node.op == "call_module" else None
        if module is not None and is_norm(module):
            return getattr(module.running_var, "shape", [None])[0]
        if (call := call_of(node, model)) is None:
            break
        if call.function == "linear" and module is not None:
            return module.weight.shape[-1]
        if call.function not in ("dropout", "clone", "contiguous"):
            break
    return None


def _is_batch(size: Any, x: fx.Node) -> bool:
    """Tell `x.size(0)`, `len(x)`, `x.size()[0]` and `x.shape[0]`."""
    if isinstance(size, fx.Node) and size.target is operator.getitem and size.args[1] == 0:
        whole: Any = size.args[0]
        return (whole.target, whole.args) in ((getattr, (x, "shape")), ("size", (x,)))
    return isinstance(size, fx.Node) and (size.target, size.args) == ("size", (x, 0))


def _sizes(source: fx.Node) -> tuple[Any, ...] | None:
    """Return the sizes that a view is asked for, unless they come as one unknown value."""
    sizes: Any = (*source.args[1:], *source.kwargs.values())
    if len(sizes) == 1 and not isinstance(sizes[0], int):
        return sizes[0] if isinstance(sizes[0], tuple) else None
    return sizes


def _lengths(sizes: Any) -> Lengths:
    return tuple(size if isinstance(size, int) and size > 0 else None for size in sizes)


def _reshape(call: NodeCall, shape: Lengths) -> tuple[Role, Shape]:
    """Read a reshape that puts the lengths `new` in place of the axes from `start` to `stop`."""
    given, axes = call.arguments, range(len(shape))
    new: Lengths
    if call.function == "flatten":
        start, last = (
            axes[i] for i in fixed([given.get("start_dim", 0), given.get("end_dim", -1)])
        )
        stop, merged = last + 1, shape[start : last + 1]
        new = (math.prod(filter(None, merged)) if all(merged) else None,)
    elif call.function == "unsqueeze":
        start = stop = range(len(shape) + 1)[fixed(given["dim"])[0]]
        new = (1,)
    elif call.function == "squeeze" and isinstance(given.get("dim"), int):
        start, new = axes[given["dim"]], ()
        stop = start + 1
        if shape[start] != 1:
            return Reshape(), None
    elif call.function == "unflatten" and isinstance(given.get("unflattened_size"), tuple | list):
        start, new = axes[fixed(given["dim"])[0]], _lengths(given["unflattened_size"])
        stop = start + 1
    else:
        return Reshape(), None
    result = (*shape[:start], *new, *shape[stop:])
    if any(size and size > 1 for size in shape[start:stop]):  # those may be the channels
        return Reshape(), result
    before = {axis - len(shape): axis - len(result) for axis in range(start)}
    return Rearrange(before | {axis: axis for axis in range(stop - len(shape), 0)}), result


def _transpose(source: fx.Node, call: NodeCall, rank: int) -> Rearrange:
    order = list(range(rank))
    if call.function == "permute":
        if len(order := fixed(call.arguments.get("dims", source.args[1:]))) != rank:
            raise IndexError
    else:
        a, b = fixed([call.arguments["dim0"], call.arguments["dim1"]])
        order[a], order[b] = order[b], order[a]
    return Rearrange.transpose(order)


def _pool(call: NodeCall, shape: Lengths) -> tuple[Role, Shape]:
    function, given = call.function, call.arguments
    count, padding = int(function[-2]), given.get("padding", 0)
    counts_zeros = function.startswith("avg") and given.get("count_include_pad", True)
    zeros = counts_zeros and (names_in(padding) or any(fixed(padding)))
    role = Resample.of(
        range(-count, 0),
        shape,
        maximum="max" in function,
        zeros=bool(zeros or given.get("divisor_override")),
    )
    size = given.get("output_size")
    sizes = size if isinstance(size, tuple | list) else [size] * count
    return role, (*shape[:-count], *_lengths(sizes))


def _reduction(call: NodeCall, shape: Lengths) -> tuple[Role, Shape]:
    given = call.arguments
    if given.get("dtype") is not None:
        raise FoldError("it changes the type of its input")
    (keeps,) = fixed(given.get("keepdim", given.get("keepdims", False)))
    role = Resample.of(
        fixed(given.get("dim", given.get("axis"))),
        shape,
        maximum=call.function == "amax",
        zeros=call.function == "sum",
        drops_axes=not keeps,
    )
    ones = tuple(1 if axis in role.axes else shape[axis] for axis in range(-len(shape), 0))
    return role, ones if keeps else None


def _pad(call: NodeCall, shape: Shape) -> Resample:
    """The amounts are not read: they may depend on the input."""
    given = call.arguments
    is_constant = given.get("mode") not in ("reflect", "replicate", "circular")
    if is_constant and given.get("value") not in (None, 0):
        raise FoldError("it pads with a constant other than zero")
    return Resample.of(range(-(len(given["pad"]) // 2), 0), shape, zeros=is_constant)
