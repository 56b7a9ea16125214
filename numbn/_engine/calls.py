"""One call of an operation: check its arguments, view them, allocate its results, and launch it.

Nothing is kept from call to call, so a new shape costs what an old one does.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

from .._common import float_types
from . import checks
from .arrays import BOOL, FLOAT32, FLOAT64, Array, Library, Spec, adopt, run_usual
from .maths import Operation, Role
from .view import Axes, View, ghost_view, view_of

Named = Mapping[str, Any]  # arrays and settings. It may hold more than an operation needs


def run(
    operation: Operation, named: Named, axes: int | Axes | None, order: Axes | None = None
) -> dict[str, Array]:
    """An operation's outputs and results by name, and its mask as it was used.

    `axes` are the channel axes. `order` is the memory order of new outputs; by default it is x's.
    """
    return run_and_view(operation, named, axes, order)[0]


def run_and_view(
    operation: Operation, named: Named, axes: int | Axes | None, order: Axes | None = None
) -> tuple[dict[str, Array], View]:
    if order is None and (quickly := run_usual(operation, named, axes)):
        return quickly
    library, arrays = adopt(operation.arguments, named, operation.written)
    checks.required(operation, arrays)
    form_of, x, out = library.form, arrays["x"], arrays.get("out")
    shape, _, dtype = form = form_of(x)
    checks.float_type("x has type", dtype)
    axes = checks.channel_axes(operation, arrays, shape, axes)

    # The work takes the memory order of what it writes, so that nothing is copied back.
    own_order, is_dense = library.order(x)
    order = lead = order or own_order
    if out is not None and out is not x and form_of(out)[0] == shape:
        out_order, out_is_dense = library.order(out)
        lead = out_order if out_is_dense else order
    if operation.per_ghost:
        view = ghost_view(shape, lead, axes, named["ghost"])
    else:
        view = view_of(shape, lead, axes)

    # Nearly every argument has one of three forms, which show that it fits and needs no copy.
    number = FLOAT64 if dtype == FLOAT64 else FLOAT32
    channel_shape = (view.sizes[1],) if len(axes) == 1 else tuple([shape[axis] for axis in axes])
    usual = (
        form if is_dense and view.order == own_order else None,
        (channel_shape, (number.itemsize,), number),
        (channel_shape, (8,), FLOAT64),
        None,
    )
    roles = operation.roles
    unusual = [name for name, array in arrays.items() if form_of(array) != usual[roles[name]]]
    if unusual:
        specs = {name: library.spec(arrays[name]) for name in unusual}
        checks.fit(operation, specs, Spec(*form), view)
        per_channel = [name for name in arrays if roles[name] is Role.PER_CHANNEL]
        if FLOAT64 in [specs[name].dtype for name in per_channel if name in specs]:
            number, unusual = FLOAT64, [*dict.fromkeys(unusual + per_channel)]
    is_writing = not arrays.keys().isdisjoint(operation.written)
    if is_writing and (unusual or not library.are_separate(arrays, operation.written)):
        checks.written(library, operation, arrays)

    found: dict[str, Array] = {}
    for name in operation.outputs:
        found[name] = library.empty(shape, order, dtype) if found or out is None else out
    for name, is_statistic in operation.new_results:
        kind = FLOAT64 if is_statistic else number
        if name == "stats" or operation.per_ghost:
            found[name] = library.empty(*checks.rows_for(operation, view, channel_shape), kind)
        else:
            found[name] = library.empty(channel_shape, view.channel_order, kind)

    settings = operation.pick_settings(named)
    for name in operation.updated:
        settings += (_largest(form_of(arrays[name])[2]) if name in arrays else math.inf,)
    arrays.update(found)
    if unusual or view.order != order:
        _launch_on_copies(library, operation, view, arrays, unusual, number, settings)
        if "mask" in arrays:
            found["mask"] = arrays["mask"]
    else:
        library.launch(operation, view, arrays, number, settings)
    return found, view


def _launch_on_copies(
    library: Library,
    operation: Operation,
    view: View,
    arrays: dict[str, Array],
    unusual: list[str],
    number: Any,
    settings: tuple[float, ...],
) -> None:
    """Launch with a copy in `arrays` in place of each array that the kernels cannot take."""
    originals, (shape, _, dtype) = dict(arrays), library.form(arrays["x"])
    for name in operation.outputs:
        if not library.spec(arrays[name]).is_dense(view.order):
            arrays[name] = library.empty(shape, view.order, dtype)

    spare = None
    for name in unusual:
        array, role = arrays[name], operation.roles[name]
        spec = library.spec(array)
        if name == "mask":
            arrays[name] = _mask_for(library, operation, view, array, shape)
        elif name in operation.inputs and not library.can_read(spec, view):
            if spare is None:  # maps work in place, so an output that is no input can hold one
                inputs = list(map(originals.get, operation.inputs))
                outputs = map(arrays.get, operation.outputs)
                spare = [each for each in outputs if not library.overlapping(each, inputs)]
            arrays[name] = spare.pop() if spare else library.empty(shape, view.order, dtype)
            library.copy(arrays[name], array)
        elif role in (Role.PER_CHANNEL, Role.STATISTIC):
            wanted = number if role is Role.PER_CHANNEL else FLOAT64
            kind = spec.dtype if library.is_gpu else wanted
            if spec.dtype != kind or not spec.is_dense(view.channel_order):
                arrays[name] = library.empty(spec.shape, view.channel_order, kind)
                library.copy(arrays[name], array)

    library.launch(operation, view, arrays, number, settings, may_have_gaps=True)
    for name in (*operation.updated, *operation.outputs):
        if name in arrays and arrays[name] is not originals[name]:
            library.copy(originals[name], arrays[name])


def _mask_for(
    library: Library, operation: Operation, view: View, mask: Array, shape: tuple[int, ...]
) -> Array:
    """The mask as booleans that are dense in the order of the work. A pass that finds statistics
    makes a copy in any case, which the gradients will use."""
    spread = checks.mask_view(library.spec(mask), shape, view.channel_axes)
    is_ready = spread.dtype == BOOL and mask.shape == spread.shape and spread.is_dense(view.order)
    if is_ready and "r" not in operation.results:
        return mask
    copy = library.empty(spread.shape, view.order, BOOL)
    library.copy_mask(copy, mask, spread)
    return copy


@functools.cache
def _largest(dtype: Any) -> float:
    return float(float_types.finfo(dtype).max)
