"""The passes as autograd functions: each one's backward applies the next.

The first argument of each is the object from `_passes` that does the work, and holds the batch's
statistics between passes.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad


def _wanted(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    pairs = zip(gradients, ctx.needs_input_grad[1:], strict=True)
    return None, *[gradient if needed else None for gradient, needed in pairs]


def _unsupported(what: str) -> NoReturn:
    raise NotImplementedError(f"numbn's batch norm has no {what}; use torch.nn's layer for that")


class _Pass(torch.autograd.Function):
    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        """PyTorch's `apply` first binds default arguments, at more than a small batch's cost."""
        if torch._C._are_functorch_transforms_active():
            return super().apply(*arguments)
        arguments = unwrap_dead_wrappers(arguments)
        is_watched = torch.is_grad_enabled() or forward_ad._current_level >= 0
        if cls is not Normalize and not is_watched:  # a plain backward pass
            return cls.forward(*arguments)
        return super(torch.autograd.Function, cls).apply(*arguments)  # type: ignore[misc]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _unsupported("forward-mode derivative")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> NoReturn:
        _unsupported("rule for vmap, which jacrev and hessian use too")


class Normalize(_Pass):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return arguments[0].forward(*arguments[1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.passes, x, gamma, _, mean, var = inputs
        ctx.save_for_backward(
            x, gamma, *((mean, var) if ctx.passes.uses_statistics else [None] * 2)
        )

    @staticmethod
    def backward(ctx: Any, gy: Any) -> Any:
        return _wanted(ctx, _Gradient.apply(ctx.passes, gy, *ctx.saved_tensors))


class _Gradient(_Pass):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return arguments[0].backward(*arguments[1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.passes = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.set_materialize_grads(False)  # the kernels read None as zeros, for free

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return _wanted(ctx, _SecondOrder.apply(ctx.passes, *ctx.saved_tensors, *cotangents))


class _SecondOrder(_Pass):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return arguments[0].second_order(*arguments[1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        _unsupported("third derivative")
