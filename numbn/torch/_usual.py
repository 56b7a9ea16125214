"""The fast path, for the usual call: dense tensors, no residual or mask, ordinary autograd.

On a small batch a call is mostly Python. So this looks at each tensor once, and then goes straight
to the kernel. Whatever it cannot serve takes the general path, through `_autograd` and `_passes`.
"""

from typing import Any

import torch
from torch import Tensor, empty_like, float64, get_num_threads, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._engine.arrays.dense_tensors import TYPES, describe, forms_for, launch_for, new_like
from .._engine.arrays.torch import unbundle
from .._engine.gpu_support import GpuKernelError
from . import _devices, _recompute
from ._autograd import bare_apply, leaf_gradients, wanted
from ._calls import Call, OptionalTensors
from ._passes import STATS, operation_for
from ._private import is_eager, is_profiling, shown_as


def normalize(
    x: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    var: Any,
    training: Any,
    momentum: Any,
    eps: Any,
    activation: tuple[str | None, float],
) -> Tensor | None:
    """Return the output, or None if the call is not a usual one. `is_direct` must hold."""
    is_recorded = is_grad_enabled()
    if training is True:
        if is_recorded and _recompute.context.recipes is not None:
            return None
    elif training is not False or is_recorded or mean is None:
        return None
    if type(momentum) is not float or type(eps) is not float or not eps > 0:
        return None
    if (mean is None) != (var is None) or not (forms := forms_for(x)):
        return None
    if not x.is_cpu and _devices.leaves_to_pytorch(x, is_worthwhile=False):
        return None
    (sizes, full_size, per_channel), device = forms, x.device
    named = {"eps": eps, "decay": 1.0 - momentum, "ddof": 1.0, "slope": activation[1]}
    mean_name, var_name = ("running_mean", "running_var") if training else ("mean", "var")
    others = ("gamma", gamma), ("beta", beta), (mean_name, mean), (var_name, var)
    if not (
        describe(named, full_size, device, (("x", x),))
        and describe(named, per_channel, device, others)
        and (sizes[0] * sizes[2] > 1 or not training)
    ):
        return None
    try:
        if is_recorded:
            return _apply(x, gamma, beta, (activation[0], forms, named))
        return None if is_profiling() else _forward(x, training, activation[0], forms, named)[0]
    except GpuKernelError:  # the general path can do without the kernel
        return None


def _forward(
    x: Tensor, training: bool, activation: str | None, forms: Any, named: dict[str, Any]
) -> tuple[Tensor, Any]:
    """Return y, and in training the statistics."""
    operation = operation_for("forward", training, activation, False, False)
    sizes, full_size, _ = forms
    _, largest, element, number = TYPES[full_size[0]]
    (y, named["y"]), stats, settings = new_like(x, full_size), None, operation.pick_settings(named)
    if training:
        stats = torch.empty(len(STATS), sizes[1], dtype=float64, device=x.device)
        named["stats"], settings = (stats.data_ptr(),), (*settings, largest, largest)
        unbundle(operation, named, sizes[1])
    launch_for(x)(operation, element, number, sizes, named, settings, get_num_threads)
    return y, stats


@shown_as("Normalize")
class Usual(torch.autograd.Function):
    """A training call. It saves what `_autograd.Direct` does, for a gradient by either path."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Any, beta: Any, prepared: tuple[Any, ...]) -> Tensor:
        y, stats = _forward(x, True, *prepared)
        ctx.prepared, ctx.beta = prepared, beta if prepared[0] else None
        ctx.save_for_backward(x, gamma, None, None, None, None, None, stats)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, gy: Any) -> OptionalTensors:
        activation, forms, named = ctx.prepared
        is_last = not (is_dynamo_compiling() or is_grad_enabled() or gy is None)
        if is_last and is_eager() and (found := _backward(ctx, gy, activation, forms, named)):
            return found
        call = Call(True, named["eps"], named["decay"], activation, named["slope"])
        return wanted(ctx, leaf_gradients(ctx, call, gy)[:3], 0)


_apply = bare_apply(Usual)


def _backward(
    ctx: Any, gy: Any, activation: str | None, forms: Any, of_forward: dict[str, Any]
) -> OptionalTensors | None:
    """x and gamma are looked at again, since their memory may have moved or gone."""
    (sizes, full_size, per_channel), saved, named = forms, ctx.saved_tensors, of_forward.copy()
    x, gamma, stats = saved[0], saved[1], saved[-1]
    device = stats.device
    if not (
        describe(named, full_size, device, (("x", x), ("gy", gy)))
        and describe(named, per_channel, device, (("gamma", gamma),))
    ):
        return None
    operation = operation_for("backward", True, activation, False, False)
    (dtype, _, _, _, rest), (_, _, element, number) = per_channel, TYPES[full_size[0]]
    gx, named["gx"] = new_like(x, full_size)
    ggamma = torch.empty(sizes[1], dtype=dtype, device=device)
    gbeta = empty_like(ggamma)
    named["ggamma"], named["gbeta"] = (ggamma.data_ptr(), *rest), (gbeta.data_ptr(), *rest)
    settings = (named["slope"],) if activation else ()
    try:
        launch_for(x)(operation, element, number, sizes, named, settings, get_num_threads)
    except GpuKernelError:
        return None
    _, needs_gamma, needs_beta, _ = ctx.needs_input_grad
    return gx, ggamma if needs_gamma else None, gbeta if needs_beta else None, None
