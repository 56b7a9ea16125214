"""How a pending tensor's sum, activation and ordinary values stand in autograd's graph."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._autograd import Eager, bare_apply, leaf_gradients, shown_as
from .._calls import LEAVES, Call, Maybe, Maybes

_RESIDUAL = LEAVES.index("residual")


class Witness:
    """Tells whether anyone could notice that a gradient has gone around a pending tensor."""

    def __init__(self, owner: object, before: "Witness | None") -> None:
        self._owner, self.before, self.was_read = weakref.ref(owner), before, False

    def could_notice(self) -> bool:
        is_own = self.was_read or self._owner() is not None
        return is_own or (self.before is not None and self.before.could_notice())


@shown_as("Normalize")
class _Activate(torch.autograd.Function):
    """The fused norm, with the pending tensor as a last input. Its gradient goes straight to the
    leaves, in one pass, unless that could be noticed."""

    @staticmethod
    def forward(ctx: Any, call: Call, make: Any, *tensors: Any) -> Tensor:
        *leaves, ctx.witness, _ = tensors
        return Eager.forward(ctx, call, make, *leaves)

    @staticmethod
    def backward(ctx: Any, gy: Maybe) -> Maybes:
        is_compiled = torch.compiler.is_dynamo_compiling()
        if gy is None or not (is_compiled or ctx.witness.could_notice()):
            return Eager.backward(ctx, gy)
        # The gradient of z is that of a residual, even of an absent one.
        call = ctx.call._replace(has_residual=True)
        if call.saves_y and not ctx.call.saves_y:
            call = call._replace(activation="leaky_relu", slope=0.0)
        of_z = leaf_gradients(ctx, call, gy)[_RESIDUAL]
        others: list[Maybe] = [None] * (len(ctx.needs_input_grad) - 1)
        if is_compiled:  # compiled autograd adds up every gradient that it needs, even a None
            for place, like in enumerate((*ctx.saved_tensors[:_RESIDUAL], gy), 2):
                if ctx.needs_input_grad[place]:
                    others[place] = torch.zeros_like(like)
        return *others, of_z


def activate(witness: Witness, pending: Tensor, call: Call, make: Any, *tensors: Maybe) -> Tensor:
    return _activate(call, make, *tensors, witness, pending)


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Tensor, residual: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, of_sum: Maybe) -> Maybes:
        return of_sum, of_sum, None


class _Reveal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, of_values: Tensor) -> Maybes:
        return of_values, None


_activate, add, reveal = map(bare_apply, (_Activate, _Add, _Reveal))
