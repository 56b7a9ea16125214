"""A norm's output, before it is known what will read it.

Everything with a side effect has happened by then: the statistics are found, and the running ones
have moved. Where no residual is awaited, the activated result is already made too.

A pending tensor has the output's shape and its place in autograd's graph, but no memory. Whatever
reads it gets the right values, and it then turns into an ordinary tensor, in the same object.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..._engine.arrays import dense_strides
from .. import _functional, _passes, _recompute
from .._calls import LEAVES, PLAIN, Call, Maybe, Maybes, is_eager, is_watched, order_of
from . import readers
from .readers import Activated
from .sites import Site, site_now

_dense_strides = functools.lru_cache(4096)(dense_strides)
_RESIDUAL = LEAVES.index("residual")


class _State:
    """What it takes to finish one call of a norm."""

    def __init__(self, site: Site, call: Call, tensors: Maybes, stats: Maybe) -> None:
        self.site, self.call, self.stats = site, call, stats
        x, gamma, beta, mean, var, residual, _ = self.tensors = tensors
        # In training, the statistics stand for everything per channel.
        self.check = _recompute.Unchanged(
            (x, residual, *(() if call.training else (gamma, beta, mean, var)))
        )
        self.is_recorded = torch.is_grad_enabled()
        self.activated: Tensor | None = None
        self.values: Tensor | None = None  # the unactivated ones, once anything has asked

    def unactivated(self) -> Tensor:
        if self.values is None:
            self.check()
            self.values, self.activated = _passes.repeat(self.call, *self.tensors, self.stats), None
        return self.values

    def can_fuse(self) -> bool:
        is_as_before = self.values is None and self.is_recorded == torch.is_grad_enabled()
        return (
            is_as_before and is_eager() and not is_watched() and not _recompute.has_foreign_hooks()
        )

    def activate(self, asked: Activated) -> Tensor | None:
        if asked[:2] != (self.site.activation, self.site.slope) or not self.can_fuse():
            return None
        if not self.call.has_residual:
            y, self.activated = self.activated, None
            return y
        self.check()
        call = self.call._replace(activation=asked.name, slope=asked.slope)
        tensors = list(self.tensors)
        if self.is_recorded and not call.saves_y:  # the model is still free to change its own
            tensors[_RESIDUAL] = tensors[_RESIDUAL].clone()  # type: ignore[union-attr]

        def make() -> tuple[Tensor, Maybe]:
            return _passes.repeat(call, *tensors, self.stats), self.stats

        return _functional.recorded(call, make, tuple(tensors))

    def add(self, own: Tensor, residual: Tensor) -> "Pending | None":
        """The sum, still pending. Its strides must not depend on which term comes first."""
        awaits = self.site.has_residual and not self.call.has_residual and self.can_fuse()
        if not awaits or type(residual) not in PLAIN or residual.layout != torch.strided:
            return None
        with torch._C.DisableTorchFunctionSubclass():
            forms = [(t.shape, t.stride(), t.dtype, t.device) for t in (own, residual)]
        if forms[0] != forms[1] or residual.is_inference():
            return None
        self.check()
        tensors = *self.tensors[:_RESIDUAL], residual, None
        state = _State(self.site, self.call._replace(has_residual=True), tensors, self.stats)
        return _pending(state)


class _Reveal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: "Pending") -> Tensor:
        return pending.state.unactivated().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Pending(Tensor):
    state: _State

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in readers.QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (found := _fused(func, args, kwargs)) is not None:
            return found
        for pending in _among((args, kwargs)):
            pending._reveal()
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        """For compiled code, which asks no one's `__torch_function__`."""
        args, kwargs = tree_map_only(
            cls, lambda each: each.state.unactivated(), (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def _reveal(self) -> None:
        if type(self) is Pending:
            with torch.inference_mode(False), torch.set_grad_enabled(self.state.is_recorded):
                self._become(super(torch.autograd.Function, _Reveal).apply(self))

    def _become(self, other: Tensor) -> Tensor:
        """Trade places, so that every name for this object has the other tensor."""
        own = vars(self).pop("state")
        if isinstance(other, Pending):
            self.state = other.state
        self.__class__, other.__class__ = type(other), Pending  # type: ignore[assignment]
        other.state = own  # type: ignore[attr-defined]
        torch._C._swap_tensor_impl(self, other)
        return self


def _among(value: Any) -> Iterator[Pending]:
    if isinstance(value, Pending):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _among(member)


def _fused(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The result of a call, if it is the one that a pending argument awaits."""
    first = args[0] if args else None
    if isinstance(first, Pending):
        if asked := readers.activation_in(func, args, kwargs):
            y = first.state.activate(asked)
            return first._become(y) if y is not None and asked.is_in_place else y
        if readers.passes_on(func, args, kwargs):
            return first
    if (is_in_place := readers.sum_in(func, args, kwargs)) is None:
        return None
    own, residual = args if isinstance(first, Pending) else args[::-1]
    if is_in_place and own is not first:
        return None
    total = own.state.add(own, residual)
    return own._become(total) if total is not None and is_in_place else total


def _pending(state: _State) -> Pending:
    x = state.tensors[0]
    assert x is not None
    strides = _dense_strides(x.shape, order_of(x), 1)
    shell = Tensor._make_wrapper_subclass(Pending, x.shape, strides, dtype=x.dtype, device=x.device)
    shell.state = state
    if state.is_recorded:
        _functional.recorded(state.call, lambda: (shell, state.stats), state.tensors)
    return shell


def start(
    norm: nn.Module, tensors: Any, training: bool, momentum: float, eps: float
) -> Tensor | None:
    """A norm's output as a pending tensor, or None if it should not be one.

    Checkpointing runs a forward pass again and needs the same steps, which no prediction can
    promise. In inference mode, no one would notice an input that is changed in place meanwhile.
    """
    is_plain = (
        tensors[_RESIDUAL] is None and tensors[-1] is None and not getattr(norm, "_activation", "")
    )
    if is_watched() or not (is_plain and _functional.settings_suit(training, momentum, eps)):
        return None
    if (
        torch.is_inference_mode_enabled()
        or _recompute.has_foreign_hooks()
        or not (site := site_now(norm))
    ):
        return None
    plain = Call(bool(training), eps, 1.0 - momentum)
    call = (
        plain if site.has_residual else plain._replace(activation=site.activation, slope=site.slope)
    )
    if not (plan := _functional.eager_plan(call, tensors)) or any(
        t is not None and t.is_inference() for t in tensors
    ):
        return None

    if site.has_residual:
        return _pending(
            _State(site, plain, tensors, _passes.measure(call, *tensors) if training else None)
        )
    y, stats = _functional.run_eagerly(call, tensors, plan)
    state = _State(site, plain, tensors, stats)
    state.activated = y
    return _pending(state)
