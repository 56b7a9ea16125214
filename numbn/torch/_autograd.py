"""The passes as autograd functions. With J and H the derivatives of y and of ⟨gy, y⟩ by the leaves:

    Normalize     leaves → y
    Gradient      gy, leaves → Jᵀgy
    SecondOrder   gy, leaves, u → Ju, Hu

H is symmetric, so these three also give each other's forward-mode derivatives, and SecondOrder's
gradient by u. Only a true third derivative is composed of PyTorch's operations. The statistics are
passed along as constants, since each pass's formulas already follow them back to x.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._engine.gpu_support import GpuKernelError
from . import _composed, _passes, _private, _recompute
from ._batching import forward_over_batch, over_batch
from ._calls import LEAVES, PLAIN_TENSORS, SAVED, Call, OptionalTensors
from ._operator import BACKWARD, FORWARD, SECOND_ORDER, run_pass
from ._private import is_eager, is_legacy_batched, shown_as, unwrap_if_dead

_MASK = SAVED.index("mask")
_NO_LEAVES = (None,) * len(LEAVES)


def bare_apply(cls: Any) -> Callable[..., Any]:
    """`cls.apply` without its checks, which cost more than a small batch does."""
    return super(torch.autograd.Function, cls).apply


def wanted(ctx: Any, gradients: OptionalTensors, first: int = 1) -> OptionalTensors:
    """Place `gradients` among the function's arguments from `first`, where they are needed."""
    found: list[Tensor | None] = [None] * len(needs := ctx.needs_input_grad)
    for place, gradient in enumerate(gradients, first):
        if needs[place]:
            found[place] = gradient
    return tuple(found)


def _sums(left: OptionalTensors, right: OptionalTensors) -> OptionalTensors:
    return tuple(
        b if a is None else a if b is None else a + b for a, b in zip(left, right, strict=True)
    )


def _is_legacy_batch(*tensors: Tensor | None) -> bool:
    """`is_grads_batched` has a `vmap` of its own, which autograd functions cannot join."""
    return any(tensor is not None and is_legacy_batched(tensor) for tensor in tensors)


def is_last_derivative(gy: Any) -> bool:
    """Return whether nothing records this backward pass, so that it may go straight to a kernel."""
    if torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled():
        return False
    return type(gy) in PLAIN_TENSORS and not is_legacy_batched(gy) and is_eager()


def _composed_pass(
    function: Callable[..., OptionalTensors], call: Call, saved: OptionalTensors
) -> Callable[..., OptionalTensors]:
    if call.group is not None:
        raise NotImplementedError("a synchronized batch norm has derivatives to the second order")
    return functools.partial(function, call, saved[_MASK])


def gradient(call: Call, gy: Tensor, *saved: Tensor | None) -> OptionalTensors:
    if _is_legacy_batch(gy):
        return _composed_pass(_composed.backward, call, saved)(gy, *saved[:_MASK])
    return Gradient.apply(call, gy, *saved)


def second_order(
    call: Call, gy: Tensor | None, saved: OptionalTensors, cotangents: OptionalTensors
) -> OptionalTensors:
    if _is_legacy_batch(gy, *cotangents):
        return _composed_pass(_composed.second_order, call, saved)(gy, *saved[:_MASK], *cotangents)
    return SecondOrder.apply(call, gy, *saved, *cotangents)


class _Pass(torch.autograd.Function):
    @classmethod
    def apply(cls, call: Call, *tensors: Any) -> Any:
        """PyTorch's `apply` first binds default arguments, at more than a small batch's cost."""
        if _private.is_transforming():
            return super().apply(call, *tensors)
        # What outlives a transform of torch.func is still wrapped, and has no memory of its own.
        plain = [tensor if tensor is None else unwrap_if_dead(tensor) for tensor in tensors]
        return bare_apply(cls)(call, *plain)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)  # the kernels read None as zeros, for free
        ctx.forms = [None if each is None else (each.shape, each.dtype) for each in output]

    @classmethod
    def vmap(cls, info: Any, dims: Any, call: Call, *tensors: Any) -> Any:
        apply = functools.partial(cls.apply, call)
        results, axes = over_batch(apply, info.batch_size, tensors, dims[1:], 1 + _MASK)
        return results, tuple(axes)


def _as_tangents(ctx: Any, found: OptionalTensors) -> OptionalTensors:
    """Give each result a tangent of its own type, as PyTorch requires."""
    x = ctx.saved_tensors[1]
    return tuple(
        form and (x.new_zeros(form[0], dtype=form[1]) if each is None else each.to(form[1]))
        for each, form in zip(found, ctx.forms, strict=True)
    )


def saved_by(ctx: Any, call: Call) -> OptionalTensors:
    """Return what a forward pass saved, in the order of SAVED."""
    x, gamma, beta, mean, var, residual, mask, stats = ctx.saved_tensors
    residual = residual.detach() if call.saves_y else residual
    return x, gamma, ctx.beta if beta is None else beta, mean, var, residual, mask, stats


def _to_save(
    call: Call,
    y: Tensor,
    stats: Tensor | None,
    x: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    *others: Tensor | None,
) -> OptionalTensors:
    """Keep only what the gradients depend on, so that the rest may be freed or changed."""
    mean, var, residual, mask = others
    if call.training:
        mean = var = None
    if not call.activation:
        beta = residual = None
    elif residual is not None and call.saves_y:
        residual = y
    return x, gamma, beta, mean, var, residual, mask, stats


def _first_order(options: tuple[Any, ...], gy: Tensor, *saved: Tensor | None) -> OptionalTensors:
    call = Call(*options)
    if call.has_residual and not (call.activation or call.has_mask):
        return *gradient(call.plain, gy, *saved)[:-1], gy
    return gradient(call, gy, *saved)


_first_order_in_graph = torch.compiler.allow_in_graph(_first_order)
_first_order_outside = torch.compiler.disable(lambda *arguments: _first_order(*arguments))


def leaf_gradients(ctx: Any, call: Call, gy: Tensor | None) -> OptionalTensors:
    if gy is None:
        return _NO_LEAVES
    if torch.compiler.is_dynamo_compiling():  # compiled autograd
        first_order = _first_order_in_graph if call.group is None else _first_order_outside
        return first_order(tuple(call), gy, *saved_by(ctx, call))
    return _first_order(call, gy, *saved_by(ctx, call))


@shown_as("Normalize")
class Normalize(_Pass):
    """The forward pass in the form that every transform of PyTorch can follow."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor | None) -> OptionalTensors:
        return run_pass(FORWARD, call, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.beta, (y, stats) = None, output
        saved = _to_save(ctx.call, y, stats, *tensors)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        if ctx.call.training:
            ctx.mark_non_differentiable(stats)

    @staticmethod
    def backward(ctx: Any, gy: Tensor | None, _: None) -> OptionalTensors:
        return wanted(ctx, leaf_gradients(ctx, ctx.call, gy))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> OptionalTensors:
        return second_order(ctx.call, None, saved_by(ctx, ctx.call), tangents[:_MASK])[0], None

    @classmethod
    def vmap(cls, info: Any, dims: Any, call: Call, *tensors: Any) -> Any:
        apply = functools.partial(cls.apply, call)
        results, axes = forward_over_batch(apply, call, info.batch_size, tensors, dims[1:])
        return results, tuple(axes)


@shown_as("Normalize")
class Direct(torch.autograd.Function):
    """`Normalize` where only ordinary autograd is at work, but `_usual` cannot serve."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        x: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        *others: Tensor | None,
    ) -> Any:
        y: Any
        y, stats = _passes.forward(call, x, gamma, beta, *others)
        if _recompute.context.recipes is not None:
            ctx.output = _recompute.remember(call, y, stats, x, gamma, beta, *others)
        ctx.call, ctx.beta = call, None
        if call.training and call.activation:
            # The gradients take its value from `stats`. Unsaved, it may change, as in torch.nn.
            ctx.beta, beta = beta, None
        ctx.save_for_backward(*_to_save(call, y, stats, x, gamma, beta, *others))
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, gy: Any) -> OptionalTensors:
        call = ctx.call
        if is_last_derivative(gy) and (call.activation or not call.has_residual):
            try:
                return wanted(ctx, _passes.backward(call, gy, *ctx.saved_tensors))
            except GpuKernelError:  # the general path can do without the kernel
                pass
        return wanted(ctx, leaf_gradients(ctx, call, gy))


@shown_as("Frozen")
class Frozen(torch.autograd.Function):
    """A call with given statistics, of which only x and the residual need gradients.

    It does not hold x. The activation must be piecewise linear, and its slope is read from y.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> Any:
        y: Any = _passes.forward(call, *tensors)[0]
        _, gamma, _, _, var, _, _ = tensors
        scale = (var.to(torch.promote_types(var.dtype, torch.float32)) + call.eps).rsqrt_()
        scale = (scale if gamma is None else scale.mul_(gamma)).view(-1, *[1] * (y.ndim - 2))
        # Of these, only PyTorch's ReLU saves its output. The others' may still be changed in place.
        gate = y if call.activation == "relu" else None
        if call.activation == "relu6":
            gate = (y <= 0).logical_or_(y >= 6)
        elif call.activation == "leaky_relu":
            gate = (y > 0).logical_not_()
        ctx.call = call
        ctx.save_for_backward(scale, gate)
        return y

    @staticmethod
    def backward(ctx: Any, gy: Tensor) -> OptionalTensors:
        (scale, gate), activation = ctx.saved_tensors, ctx.call.activation
        if activation == "relu":
            gy = torch.ops.aten.threshold_backward(gy, gate, 0)
        elif activation:
            gy = torch.where(gate, 0.0 if activation == "relu6" else gy * ctx.call.slope, gy)
        return wanted(ctx, ((gy * scale).to(gy.dtype), None, None, None, None, gy))


apply_direct, apply_frozen = bare_apply(Direct), bare_apply(Frozen)


@shown_as("Gradient")
class Gradient(_Pass):
    @staticmethod
    def forward(call: Call, *tensors: Tensor | None) -> OptionalTensors:
        return run_pass(BACKWARD, call, *tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> OptionalTensors:
        gy, *saved = ctx.saved_tensors
        if torch.compiler.is_dynamo_compiling():
            return wanted(ctx, _second_order_outside(ctx.call, gy, tuple(saved), cotangents))
        return wanted(ctx, second_order(ctx.call, gy, tuple(saved), cotangents))

    @staticmethod
    def jvp(ctx: Any, _: None, of_gy: Tensor | None, *of_saved: Tensor | None) -> OptionalTensors:
        gy, *saved = ctx.saved_tensors
        found = second_order(ctx.call, gy, tuple(saved), of_saved[:_MASK])[1:]
        if of_gy is not None:
            found = _sums(found, gradient(ctx.call, of_gy, *saved))
        return _as_tangents(ctx, found)


_second_order_outside = torch.compiler.disable(second_order)


def _taken_apart(
    tensors: OptionalTensors,
) -> tuple[Tensor | None, OptionalTensors, OptionalTensors]:
    """Split the arguments of a second order into gy, the saved tensors and the cotangents."""
    return tensors[0], tensors[1 : 1 + len(SAVED)], tensors[1 + len(SAVED) :]


def _is_awaited(ctx: Any, first: OptionalTensors) -> bool:
    """Will the running backward pass use the gradient of any of the `first` tensors?"""
    present = sum(tensor is not None for tensor in first)
    try:
        nodes = [node for node, _ in ctx.next_functions[:present] if node is not None]
        return any(map(_private.will_execute, nodes))
    except RuntimeError:  # which is how it answers for a leaf that was asked for
        return True


@shown_as("SecondOrder")
class SecondOrder(_Pass):
    @staticmethod
    def forward(call: Call, *tensors: Tensor | None) -> OptionalTensors:
        return run_pass(SECOND_ORDER, call, *tensors)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, of_ggy: Tensor | None, *of_leaves: Tensor | None) -> OptionalTensors:
        tensors, call = ctx.saved_tensors, ctx.call
        gy, saved, u = _taken_apart(tensors)
        if _is_awaited(ctx, (gy, *saved[:_MASK])):
            function = _composed_pass(_composed.second_order, call, saved)
            found = _composed.pull_back(function, (gy, *saved[:_MASK], *u), (of_ggy, *of_leaves))
            return wanted(ctx, (*found[: 1 + _MASK], None, None, *found[1 + _MASK :]))

        by_u = _NO_LEAVES if of_ggy is None else gradient(call, of_ggy, *saved)
        if gy is not None and any(each is not None for each in of_leaves):
            by_u = _sums(by_u, second_order(call, gy, saved, of_leaves)[1:])
        return wanted(ctx, by_u, 2 + len(SAVED))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> OptionalTensors:
        gy, saved, u = _taken_apart(ctx.saved_tensors)
        of_gy, of_saved, of_u = _taken_apart(tangents)
        function = _composed_pass(_composed.second_order, ctx.call, saved)
        point, along = (gy, *saved[:_MASK], *u), (of_gy, *of_saved[:_MASK], *of_u)
        return _as_tangents(ctx, _composed.push_forward(function, point, along))
