"""The kernels as a custom operator, which `torch.compile` calls without looking inside.

A compiled graph has no second order, so only the first is here.
"""

from typing import Any

import torch
from torch import Tensor

from .._engine.maths import BACKWARD, FIXED_BACKWARD, FIXED_FORWARD, FORWARD
from ._passes import Maybe, run

_OPERATIONS = {each.name: each for each in (FORWARD, BACKWARD, FIXED_FORWARD, FIXED_BACKWARD)}


@torch.library.custom_op("numbn::run", mutates_args=())
def _run(
    name: str, tensors: list[Tensor], present: list[bool], eps: float, decay: float
) -> list[Tensor]:
    """Outputs, float64 results and new running statistics: autograd wants no side effects."""
    operation, arrays = _OPERATIONS[name], _scatter(tensors, present)
    first = len(arrays) - operation.updated
    arrays[first:] = [array if array is None else array.clone() for array in arrays[first:]]
    output, *results = run(
        operation, *arrays, eps=eps, decay=decay, out=torch.empty_like(arrays[0])
    )
    updated = [array for array in arrays[first:] if array is not None]
    return [output, *(result.double() for result in results), *updated]


@_run.register_fake
def _(
    name: str, tensors: list[Tensor], present: list[bool], eps: float, decay: float
) -> list[Tensor]:
    operation, arrays, x = _OPERATIONS[name], _scatter(tensors, present), tensors[0]
    results = [x.new_empty(x.shape[1], dtype=torch.float64) for _ in range(operation.results)]
    updated = [a.clone() for a in arrays[len(arrays) - operation.updated :] if a is not None]
    return [torch.empty_like(x), *results, *updated]


def _scatter(tensors: list[Tensor], present: list[bool]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if flag else None for flag in present]


def _call(name: str, arrays: list[Maybe], eps: float, decay: float = 0.0) -> list[Tensor]:
    present = [array is not None for array in arrays]
    return _run(name, [array for array in arrays if array is not None], present, eps, decay)


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    name, tensors, ctx.present, ctx.eps, _ = inputs
    ctx.training = name == FORWARD.name
    x, *given = _scatter(tensors, ctx.present)
    if ctx.training:
        _, mean, residual, _, inv_std, *_ = output
        ctx.save_for_backward(x, mean, residual, inv_std, given[0])
    else:
        ctx.save_for_backward(x, *given[:3])


def _backward(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    x, *given = ctx.saved_tensors
    operation = BACKWARD if ctx.training else FIXED_BACKWARD
    gx, ggamma, gbeta, *others = _call(operation.name, [x, cotangents[0], *given], ctx.eps)
    gradients = [gx, ggamma, gbeta, None, None] if ctx.training else [gx, *others, ggamma, gbeta]
    kept = [gradient for gradient, flag in zip(gradients, ctx.present, strict=True) if flag]
    return None, kept, None, None, None


_run.register_autograd(_backward, setup_context=_save)


def normalize(tensors: tuple[Maybe, ...], training: bool, momentum: float, eps: float) -> Tensor:
    x, gamma, beta, mean, var = tensors
    if not training:
        return _call(FIXED_FORWARD.name, [x, mean, var, gamma, beta], eps)[0]
    y, *results = _call(FORWARD.name, [x, gamma, beta, mean, var], eps, 1.0 - momentum)
    if mean is not None and var is not None:
        mean.copy_(results[-2].detach())
        var.copy_(results[-1].detach())
    return y
