"""The passes as autograd functions: each one's backward applies the next.

The first argument of each is the object from `_passes` that does the work, and holds the batch's
statistics between passes.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

_Forward = TypeVar("_Forward", bound=Callable[..., Any])


def _with_signature(forward: _Forward) -> _Forward:
    """`Function.apply` inspects `forward` at every call, which takes longer than a small batch."""
    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
    return forward


def _wanted(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    pairs = zip(gradients, ctx.needs_input_grad[1:], strict=True)
    return None, *[gradient if needed else None for gradient, needed in pairs]


def _unsupported(what: str) -> NoReturn:
    raise NotImplementedError(f"numbn's batch norm has no {what}; use torch.nn's layer for that")


class _Pass(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _unsupported("forward-mode derivative")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> NoReturn:
        _unsupported("rule for vmap, which jacrev and hessian use too")


class Normalize(_Pass):
    @staticmethod
    @_with_signature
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
    @_with_signature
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
    @_with_signature
    def forward(*arguments: Any) -> Any:
        return arguments[0].second_order(*arguments[1:])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        _unsupported("third derivative")
