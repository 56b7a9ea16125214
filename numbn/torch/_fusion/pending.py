"""A norm's output, before it is known what will read it.

Everything with a side effect has happened by then: the statistics are found, and the running ones
have moved. Where no residual is awaited, the activated result is already made too.

A pending tensor has the output's shape and its place in autograd's graph, but no memory. Whatever
reads it gets the right values, and it then turns into an ordinary tensor, in the same object.
Only one that has gone into a fused result stays as it is, since that result's graph leads to it.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..._engine.arrays import dense_strides
from .. import _functional, _passes, _recompute
from .._calls import LEAVES, PLAIN, Call, Maybe, Maybes, is_eager, is_watched, order_of
from . import nodes, readers
from .readers import Activated
from .sites import Site, site_now

_dense_strides = functools.lru_cache(4096)(dense_strides)
_RESIDUAL = LEAVES.index("residual")


class _State:
    """What it takes to finish one call of a norm."""

    def __init__(self, site: Site, call: Call, tensors: Maybes, before: "_State | None") -> None:
        self.site, self.call, self.tensors = site, call, tensors
        self.check = _recompute.Unchanged((tensors[0], tensors[_RESIDUAL]))
        self.is_recorded = torch.is_grad_enabled()
        self.witness: nodes.Witness = nodes.Witness(self, before.witness if before else None)
        self.stats: Maybe = before.stats if before else None
        self.given: Maybes = before.given if before else (None,) * (_RESIDUAL - 1)
        self.activated: Maybe = None
        self.values: Maybe = None  # the unactivated ones, once anything has asked
        self.has_gone_on = False  # into a sum or an activation that is not in place
        self.stand_in: Maybe = None  # what is read in its place after that

    def output(self, call: Call) -> Tensor:
        x, residual = self.check()
        return _passes.repeat(call, x, *self.given, residual, None, self.stats)

    def unactivated(self) -> Tensor:
        if self.values is None:
            self.values, self.activated = self.output(self.call), None
            self.witness.was_read = True
        return self.values

    def can_fuse(self) -> bool:
        is_as_before = self.values is None and self.is_recorded == torch.is_grad_enabled()
        is_free = is_eager() and not is_watched() and not _recompute.has_foreign_hooks()
        return is_as_before and is_free and not self.has_gone_on


class Pending(Tensor):
    state: _State

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in readers.QUESTIONS:
            if (found := _fused(func, args, kwargs)) is not None:
                return found
            own = functools.partial(cls._revealed, for_its_gradient=func in readers.GRADIENTS)
            args, kwargs = _replaced((args, kwargs), own)
            if func not in readers.GRADIENTS:
                return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        """For compiled code, which asks no one's `__torch_function__`."""
        args, kwargs = _replaced((args, kwargs or {}), lambda each: each.state.unactivated())
        return func(*args, **kwargs)

    def _revealed(self, for_its_gradient: bool) -> Tensor:
        state = self.state
        if state.stand_in is None:
            with torch.inference_mode(False), torch.set_grad_enabled(state.is_recorded):
                state.stand_in = nodes.reveal(self, state.unactivated())
        if not state.has_gone_on:
            ordinary, state.stand_in = state.stand_in, None
            return self._become(ordinary)
        return self if for_its_gradient and not state.stand_in._version else state.stand_in

    def _become(self, other: Tensor) -> Tensor:
        """Trade places, so that every name for this object has the other tensor."""
        own = vars(self).pop("state")
        if isinstance(other, Pending):
            self.state = other.state
        self.__class__, other.__class__ = type(other), Pending  # type: ignore[assignment]
        other.state = own  # type: ignore[attr-defined]
        torch._C._swap_tensor_impl(self, other)
        return self

    def _activate(self, asked: Activated) -> Tensor | None:
        state, site = self.state, self.state.site
        is_awaited = (asked.name, asked.slope) == (site.activation, site.slope)
        if not (is_awaited and state.call.has_residual == site.has_residual and state.can_fuse()):
            return None
        call = state.call._replace(activation=asked.name, slope=asked.slope)
        y, state.activated, tensors = state.activated, None, list(state.tensors)
        if call.has_residual and state.is_recorded and not call.saves_y:
            # The model is still free to change its own.
            tensors[_RESIDUAL] = state.check()[1].clone()  # type: ignore[union-attr]

        def make() -> tuple[Tensor, Maybe]:
            return state.output(call) if y is None else y, state.stats

        if asked.is_in_place and not state.witness.before:  # then no name is left for the output
            return self._become(_functional.recorded(call, make, tuple(tensors)))
        apply = functools.partial(nodes.activate, state.witness, self)
        result = _functional.recorded(call, make, tuple(tensors), apply)
        state.has_gone_on = True
        return self._become(result) if asked.is_in_place else result

    def _add(self, residual: Tensor, is_in_place: bool) -> Tensor | None:
        """The sum, still pending. Its strides must not depend on which term comes first."""
        state = self.state
        awaits = state.site.has_residual and not state.call.has_residual and state.can_fuse()
        if not awaits or type(residual) not in PLAIN or residual.layout != torch.strided:
            return None
        with torch._C.DisableTorchFunctionSubclass():
            forms = [(t.shape, t.stride(), t.dtype, t.device) for t in (self, residual)]
        if forms[0] != forms[1] or residual.is_inference():
            return None
        tensors = state.check()[0], *state.tensors[1:_RESIDUAL], residual, None
        total = _shell(_State(state.site, state.call._replace(has_residual=True), tensors, state))
        nodes.add(self, residual, lambda: total)
        if not is_in_place:
            state.has_gone_on = True
            return total
        total.state.witness.before = None
        return self._become(total)


def _replaced(value: Any, replace: Any) -> Any:
    """With each pending tensor replaced, in any nesting."""
    if isinstance(value, Pending):
        return replace(value)
    if not isinstance(value, list | tuple | dict):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_replaced(member, replace) for member in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return new if isinstance(value, list) else tuple(new)


def _fused(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The result of a call, if it is the one that a pending argument awaits."""
    first = args[0] if args else None
    if isinstance(first, Pending):
        if asked := readers.activation_in(func, args, kwargs):
            return first._activate(asked)
        if readers.passes_on(func, args, kwargs):
            return first
    if (is_in_place := readers.sum_in(func, args, kwargs)) is None:
        return None
    own, residual = args if isinstance(first, Pending) else args[::-1]
    return None if is_in_place and own is not first else own._add(residual, is_in_place)


def _shell(state: _State) -> Pending:
    x = state.tensors[0]
    assert x is not None
    strides = _dense_strides(x.shape, order_of(x), 1)
    shell = Tensor._make_wrapper_subclass(Pending, x.shape, strides, dtype=x.dtype, device=x.device)
    shell.state = state
    return shell


def start(
    norm: nn.Module, tensors: Any, training: bool, momentum: float, eps: float
) -> Tensor | None:
    """A norm's output as a pending tensor, or None if it should not be one.

    Checkpointing runs a forward pass again and needs the same steps, which no prediction can
    promise. In inference mode, no one would notice an input that is changed in place meanwhile.
    """
    has_more = getattr(norm, "_activation", "") or any(t is not None for t in tensors[_RESIDUAL:])
    if has_more or is_watched() or not _functional.settings_suit(training, momentum, eps):
        return None
    if torch.is_inference_mode_enabled() or _recompute.has_foreign_hooks():
        return None
    if not (site := site_now(norm)):
        return None
    call = plain = Call(bool(training), eps, 1.0 - momentum)
    if not site.has_residual:
        call = Call(plain.training, eps, plain.decay, site.activation, site.slope)
    plan = _functional.eager_plan(call, tensors)
    if not plan or any(each is not None and each.is_inference() for each in tensors):
        return None

    state = _State(site, plain, tensors, None)
    if not training:  # it may be read after these have moved on. In training, stats has them all
        state.given = tuple(t if t is None else t.detach().clone() for t in tensors[1:_RESIDUAL])

    def make() -> tuple[Tensor, Maybe]:
        if not site.has_residual:
            state.activated, state.stats = _functional.run_plan(plan, call, tensors)
        elif training:
            state.stats = _passes.measure(call, *tensors)
        return _shell(state), state.stats

    return _functional.recorded(plain, make, tensors)
