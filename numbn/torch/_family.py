"""Training with renormalization or ghost batches.

The usual call and its gradient run on the kernels. A second order, the compiler and the transforms
take the same formulas in PyTorch's operations.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._engine import passes
from .._engine.gpu_support import GpuKernelError
from .._engine.maths import Fusion, fused, operations
from .._engine.view import ghost_count
from . import _composed, _devices, _functional, _passes, _private
from ._autograd import bare_apply, is_last_derivative, wanted
from ._calls import Call, OptionalTensors
from ._functional import Activated, Tensors
from ._recompute import pack

Limits = tuple[float, float] | None


def normalize(
    tensors: Tensors,
    momentum: float,
    eps: float,
    activation: Activated,
    renorm: Limits,
    ghost: int | None,
    is_average: bool,
) -> Tensor:
    """Normalize by the batch's statistics. `is_average` says that the layer has no momentum."""
    x, gamma, beta, mean, var, residual, mask = tensors
    _functional.check_additions(x, residual, mask)
    if x.numel() == x.shape[1]:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {x.shape}"
        )
    is_direct = not (is_average or is_dynamo_compiling()) and _private.is_direct(pack)
    if is_direct and _functional.suits(tensors, True, momentum, eps, True):
        call = Call(True, eps, 1.0 - momentum, *activation, residual is not None, mask is not None)
        try:
            return _apply(call, renorm, ghost, *tensors)
        except GpuKernelError as error:
            _devices.give_up(error)

    def corrections(own_mean: Tensor, own_var: Tensor, _: slice) -> tuple[Tensor, Tensor]:
        assert renorm is not None
        (r_max, d_max), deviation = renorm, (var.to(own_var.dtype) + eps).sqrt()
        ratio, offset = (own_var + eps).sqrt() / deviation, (own_mean - mean) / deviation
        return ratio.clamp(1 / r_max, r_max).detach(), offset.clamp(-d_max, d_max).detach()

    mask = None if mask is None else _composed.with_channel_axis(mask, x)
    y = _spelled_out(x, gamma, beta, residual, mask, eps, activation, ghost, renorm and corrections)
    if mean is not None:
        _composed.update(_composed.widened(x, mask), mask, mean, var, momentum)
    return y


def _spelled_out(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    eps: float,
    activation: Activated,
    ghost: int | None,
    corrections: Any,
) -> Tensor:
    """`corrections(mean, var, ghosts)` gives the ratio and offset of a slice of the ghosts."""
    samples, channels = x.shape[:2]
    wide = _composed.widened(x, mask).reshape(samples, channels, x[:1, :1].numel())
    valid = torch.ones_like(x[:, :1]) if mask is None else mask.expand_as(x[:, :1])
    valid = valid.reshape(samples, 1, wide.shape[2]).to(wide.dtype)

    # The ghosts of equal size are normalized together, and then the last one.
    equal = ghost_count(samples, ghost, wide.shape[2]) - 1 if ghost else 0
    cut, parts = equal * (ghost or 0), []
    for rows, ghosts, count in (
        (slice(cut), slice(equal), equal),
        (slice(cut, None), slice(equal, None), 1),
    ):
        if count:
            values, weights = (each[rows].unflatten(0, (count, -1)) for each in (wide, valid))
            size = weights.sum((1, 3)).clamp(min=1)
            mean = values.sum((1, 3)) / size
            centred = (values - mean[:, None, :, None]) * weights
            var = centred.square().sum((1, 3)) / size
            h = centred * (var + eps).rsqrt()[:, None, :, None]
            if corrections:
                ratio, offset = (
                    each[:, None, :, None].to(h.dtype) for each in corrections(mean, var, ghosts)
                )
                h = h * ratio + offset
            parts.append(h.flatten(0, 1))

    z = torch.cat(parts)
    z = z if gamma is None else z * gamma[:, None]
    z = (z if beta is None else z + beta[:, None]).reshape(x.shape).to(x.dtype)
    z = z if residual is None else z + _composed.only(mask, residual)
    return _composed.only(mask, _composed.activate(z, activation[0] or "", activation[1]))


class _OnKernels(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, renorm: Limits, ghost: int | None, *tensors: Tensor | None
    ) -> Tensor:
        x, gamma, beta, _, _, residual, _ = tensors
        named = _passes.forward_arguments(call, *tensors) | {"renorm": renorm, "ghost": ghost}
        added = passes.with_family(Fusion(call.activation, call.has_residual, call.has_mask), named)
        found = _passes.run(fused(operations.FORWARD, added), named)
        if ghost:
            passes.pool(_passes.run, operations.FORWARD, added, named, found)
        y, ctx.call, ctx.added, ctx.found = found.pop("y"), call, added, found
        ctx.save_for_backward(x, gamma, beta, residual)
        return y

    @staticmethod
    def backward(ctx: Any, gy: Tensor) -> OptionalTensors:
        leaves, call, found, gradients = ctx.saved_tensors, ctx.call, ctx.found, None
        if is_last_derivative(gy):
            named = _passes.named(call, ("x", "gamma", "beta", "residual", "gy"), (*leaves, gy))
            try:
                own = _passes.run(fused(operations.BACKWARD, ctx.added), found | named)
                if ctx.added.has_ghosts:
                    passes.add_up(_passes.run, own, "ggamma", "gbeta")
                gradients = tuple(map(own.get, ("gx", "ggamma", "gbeta", "gresidual")))
            except GpuKernelError as error:
                _devices.give_up(error)

        def corrections(mean: Tensor, _: Tensor, ghosts: slice) -> list[Tensor]:
            return [found[name].reshape(-1, mean.shape[1])[ghosts] for name in ("ratio", "offset")]

        def forward(x: Any, gamma: Any, beta: Any, residual: Any) -> OptionalTensors:
            options = found.get("mask"), call.eps, (call.activation, call.slope), found.get("ghost")
            correct = "ratio" in found and corrections
            return (_spelled_out(x, gamma, beta, residual, *options, correct),)

        gx, ggamma, gbeta, gresidual = gradients or _composed.pull_back(forward, leaves, (gy,))
        return wanted(ctx, (gx, ggamma, gbeta, None, None, gresidual), first=3)


_apply = bare_apply(_OnKernels)
