"""What a norm expects to follow it, and whether the model has changed since that was found."""

import sys
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as registry

# A norm's attribute. Pickles hold it, so it has only builtin types: the version, then what was
# found for evaluation and for training, each a reason or the fields of a Site.
SITES = "_numbn_sites"
VERSION = 1

Path = tuple[str, ...]

_CALL = nn.Module._wrapped_call_impl.__code__


class Site(NamedTuple):
    """The *owner* is the innermost module whose call holds both the norm and its activation."""

    activation: str
    slope: float
    has_residual: bool
    owner: str  # the name of its class
    depth: int  # how many modules are being called from it to the norm, that one included
    path: Path  # from the owner to the norm
    passed: tuple[tuple[Path, str], ...]  # the other modules that see the value, and their classes

    def obstacle(self, owner: nn.Module, norm: nn.Module) -> str:
        """Why the norm must return its ordinary output after all. Empty if it need not."""
        if type(owner).__name__ != self.owner or _below(owner, self.path) is not norm:
            return "it has been moved"
        if (
            registry._global_forward_hooks
            or registry._global_forward_pre_hooks
            or _has_global_backward_hooks()
        ):
            return "a global hook reads its output"
        if self.depth and _sees_outputs(norm):
            return "a hook reads its output"
        for path, kind in self.passed:
            module = _below(owner, path)
            if (
                type(module).__name__ != kind
                or "forward" in vars(module)
                or module._compiled_call_impl
            ):
                return f"{'.'.join(path)!r} has been replaced"
            if _sees_outputs(module) or module._forward_pre_hooks:
                return f"a hook on {'.'.join(path)!r} reads its output"
        return ""


def _has_global_backward_hooks() -> bool:
    return bool(registry._global_backward_hooks or registry._global_backward_pre_hooks)


def _sees_outputs(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def _below(module: Any, path: Path) -> Any:
    for name in path:
        module = None if module is None else module._modules.get(name)
    return module


def store(norm: nn.Module, in_evaluation: Site | str, in_training: Site | str) -> None:
    found = [
        each if isinstance(each, str) else tuple(each) for each in (in_evaluation, in_training)
    ]
    vars(norm)[SITES] = VERSION, *found


def _stored(norm: nn.Module) -> Site | str | None:
    version, *found = norm.__dict__.get(SITES, (None,))
    if version != VERSION:
        return None
    return site if isinstance(site := found[norm.training], str) else Site._make(site)


def site_now(norm: nn.Module) -> Site | None:
    """The norm's site, if it is being called from its owner and nothing is in the way."""
    site = _stored(norm)
    if not isinstance(site, Site):
        return None
    frame, left = sys._getframe(), site.depth
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_code is _CALL and (left := left - 1) < 0:
            return None if site.obstacle(frame.f_locals["self"], norm) else site
    return None


def site_in(model: nn.Module, name: str, norm: nn.Module) -> Site | str | None:
    """The site of a model's norm, or why it has none. None if no fusion was asked for."""
    site = _stored(norm)
    if not isinstance(site, Site):
        return site
    path = tuple(name.split(".")) if name else ()
    owners = [_below(model, path[: max(len(path) - len(site.path), 0)])]
    if owners[0] is None or _below(owners[0], site.path) is not norm:  # a norm with several names
        owners = [each for each in model.modules() if _below(each, site.path) is norm]
    return (
        (site.obstacle(owners[0], norm) or site)
        if owners
        else "its activation lies outside this module"
    )
