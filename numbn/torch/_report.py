"""What became of each norm of a model."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from .._engine.checks import Activation, activation_as_given
from . import _convert, _devices, _modules, _private
from ._folding import is_norm
from ._fusion import activations, calls, frozen, source
from ._instances import is_current, settings_of
from ._recompute import pack

_NO_SITE = "no activation directly follows it"


@dataclass(frozen=True)
class Row:
    """One norm. Pickles name this class, so it must stay here."""

    name: str
    converted: bool
    activation: Activation = None
    residual: bool = False
    reason: str | None = None
    frozen: bool = False

    def __str__(self) -> str:
        norm = "frozen norm" if self.frozen else "norm"
        parts = [norm, *["sum"] * self.residual, *[str(self.activation)] * bool(self.activation)]
        what = " + ".join(parts) if self.converted else "not converted"
        return f"{self.name!r}: {what}" + f" ({self.reason})" * bool(self.reason)


class Rows(tuple[Row, ...]):
    def __str__(self) -> str:
        converted, fused = (
            sum(bool(getattr(r, name)) for r in self) for name in ("converted", "activation")
        )
        return "\n".join([*map(str, self), f"{converted} of {len(self)} converted, {fused} fused"])


def report(model: nn.Module) -> Rows:
    """A row for each norm of `model`, as it would run now. Printing it gives a line for each.

    A row has the norm's `name`, whether it is `converted`, the `activation` that it has taken in
    or None, whether it has taken in a `residual` sum too, whether it is `frozen`, and the `reason`
    if anything was left.

    >>> from numbn.torch import convert
    >>> model = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(), nn.BatchNorm1d(3))
    >>> print(report(convert(model, fuse=True)))
    '0': norm + relu
    '2': norm (no activation directly follows it)
    2 of 2 converted, 1 fused
    """
    _convert.check_model(model)
    sites = defaultdict(list)
    for owner in model.modules():
        for norm, *site in _sites(owner):
            sites[norm].append((owner, *site))
    compiled = {m for each in filter(_private.is_compiled, model.modules()) for m in each.modules()}
    norms = ((name, module) for name, module in model.named_modules() if is_norm(module))
    return Rows(_row(name, norm, sites[norm], norm in compiled) for name, norm in norms)


def _sites(owner: nn.Module) -> Iterator[tuple[nn.Module, Any, bool]]:
    """Yield the norm, the followers and `has_residual` of each site in the methods of `owner`."""
    settings = settings_of(owner)
    if not settings.fuse:
        return
    if is_current(owner, "forward") and _convert.is_plain_sequential(type(owner)):
        modules = list(owner)  # type: ignore[call-overload]
        yield from ((each, modules[at:], False) for at, each in enumerate(modules, 1))
    if _convert.is_library_frozen(owner) and "act" in frozen.names_in(type(owner).forward):
        yield owner, calls.OWN_FOLLOWERS, False
    for name, _, sites in _convert.sites_in(type(owner), settings):
        for site in sites:
            norms = [owner] if site.norm == source.INSIDE else _convert.norms_at(owner, site.norm)
            followers = site.followers if is_current(owner, name) else ()
            yield from zip(norms, itertools.repeat(followers), itertools.repeat(site.has_residual))


def _row(name: str, norm: Any, sites: list[Any], is_compiled: bool) -> Row:
    settings, is_library_frozen = settings_of(norm), _convert.is_library_frozen(norm)
    row = Row(name, False, frozen=settings.is_frozen or is_library_frozen)
    if not (isinstance(norm, _private.BatchNorm) or is_library_frozen):
        return replace(row, reason="it is no subclass of PyTorch's batch norms")
    if not _convert.is_converted(norm):
        reason = _convert.why_not_convertible(norm) or "convert has not been called on it"
        return replace(row, reason=reason)

    row, is_own = replace(row, converted=True), isinstance(norm, _modules.Norm)
    for tensor in itertools.chain(norm.parameters(), norm.buffers()):
        if reason := _devices.why_left_to_pytorch(tensor.device.type):
            return replace(row, reason=f"it uses PyTorch's operator: {reason}")
    if is_own and norm.activation:
        return replace(row, activation=norm.activation)
    if is_compiled and not is_own:
        return replace(row, reason="it is left to the compiler")
    if _convert.OLD_SITES in vars(norm):
        return replace(row, reason="an earlier release fused it: call convert(fuse=True) again")
    if not settings.fuse:
        return row

    if any(owner is norm for owner, *_ in sites):  # what follows its own forward is never fused
        sites = [site for site in sites if site[0] is norm]
    outcomes = [replace(row, **_outcome(norm, *site)) for site in sites]
    best = max(
        outcomes, key=lambda each: bool(each.activation), default=replace(row, reason=_NO_SITE)
    )
    if best.activation and len(set(outcomes)) > 1:
        return replace(best, reason="not in all of its calls")
    return best


def _outcome(
    norm: nn.Module, owner: nn.Module, followers: Any, has_residual: bool
) -> dict[str, Any]:
    """Return the fields of a row for one site. The decision is made by what makes it in a call."""
    activation, count = activations.follow(followers, owner)
    is_ready = not _modules.is_sharing(norm) if owner is norm else calls.run_of(norm)
    if count and is_ready and _private.is_direct(pack):
        return {"activation": activation_as_given(*activation), "residual": has_residual}

    kinds = (activations.activation_of(follower, owner, is_called=False) for follower in followers)
    if not next((kind for kind in kinds if not kind or kind[0]), None):
        return {"reason": _NO_SITE}
    if _modules.is_sharing(norm):
        return {"reason": "it is synchronized"}
    if count and is_ready:
        return {"reason": "a transform, a mode or a saved-tensor hook is active"}
    if count and _private.calls_only_forward(norm):
        return {"reason": "it has its own forward"}
    return {"reason": "a hook reads its output"}
