"""The passes as autograd functions: each one's backward applies the next.

The first argument of each is the object from `_passes` that does the work, and holds the batch's
statistics between passes.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch._C._functorch import unwrap_if_dead
from torch.autograd import forward_ad


def _wanted(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    pairs = zip(gradients, ctx.needs_input_grad[1:], strict=True)
    return None, *[gradient if needed else None for gradient, needed in pairs]


def _unsupported(what: str) -> NoReturn:
    raise NotImplementedError(f"numbn's batch norm has no {what}; use torch.nn's layer for that")


class _Pass(torch.autograd.Function):
    @classmethod
    def apply(cls, passes: Any, *tensors: Any) -> Any:
        """PyTorch's `apply` first binds default arguments, at more than a small batch's cost."""
        if torch._C._are_functorch_transforms_active():
            return super().apply(passes, *tensors)
        # What outlives a transform of torch.func is still wrapped, and has no memory of its own.
        plain = [tensor if tensor is None else unwrap_if_dead(tensor) for tensor in tensors]
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return super(torch.autograd.Function, cls).apply(passes, *plain)  # type: ignore[misc]
        return cls.forward(passes, *plain)  # nothing is recording

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _unsupported("forward-mode derivative")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> NoReturn:
        _unsupported("rule for vmap, which jacrev and hessian use too")


class Normalize(_Pass):
    @staticmethod
    def forward(passes: Any, *tensors: Any) -> Any:
        return passes.forward(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.passes, x, gamma, _, mean, var = inputs
        statistics = (mean, var) if ctx.passes.uses_statistics else (None, None)
        ctx.save_for_backward(x, gamma, *statistics)

    @staticmethod
    def backward(ctx: Any, gy: Any) -> Any:
        return _wanted(ctx, _Gradient.apply(ctx.passes, gy, *ctx.saved_tensors))


class _Gradient(_Pass):
    @staticmethod
    def forward(passes: Any, *tensors: Any) -> Any:
        return passes.backward(*tensors)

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
    def forward(passes: Any, *tensors: Any) -> Any:
        return passes.second_order(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        _unsupported("third derivative")
