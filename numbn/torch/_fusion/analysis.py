"""From what becomes of each norm's output to its site, or the reason why it has none."""

import contextlib
import functools
import random
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from . import sites
from .flow import Flow, Output
from .sites import Path, Site

_UNREACHED = "no forward that could be followed calls it"

Paths = dict[nn.Module, Path]


def _paths_below(owner: nn.Module) -> Paths:
    return {
        module: tuple(name.split(".")) if name else () for name, module in owner.named_modules()
    }


def _site(output: Output, paths_below: Callable[[nn.Module], Paths]) -> Site | str:
    if output.obstacle or not output.activated:
        return output.obstacle or "no activation reads its output"
    if not output.shared:
        return "its activation lies outside every module that calls it"
    owner, *between = output.calls[output.shared - 1 :]
    paths, norm = paths_below(owner), output.calls[-1]
    if norm not in paths:
        return "it is no part of the module that calls it"
    others = dict.fromkeys(each for each in (*between[:-1], *output.passed) if each in paths)
    passed = tuple((paths[each], type(each).__name__) for each in others)
    (name, slope, _), place = output.activated, (type(owner).__name__, len(between), paths[norm])
    return Site(name, slope, output.has_residual, *place, passed)


def _sites(model: nn.Module, norms: list[nn.Module], training: bool) -> dict[nn.Module, Site | str]:
    """If a forward fails, it may be for a branch on a tensor: then the other side gets a try."""
    found: dict[nn.Module, Site | str] = dict.fromkeys(norms, _UNREACHED)
    paths_below = functools.cache(_paths_below)
    for truth in (False, True):
        flow = Flow(model, training, truth)
        for norm in norms:
            each = {_site(output, paths_below) for output in flow.outputs_of(norm)} or {_UNREACHED}
            site = "it is called more than once, and differently" if len(each) > 1 else each.pop()
            if found[norm] == _UNREACHED or (
                isinstance(found[norm], str) and isinstance(site, Site)
            ):
                found[norm] = site
        if flow.is_complete:
            break
    return found


@contextlib.contextmanager
def _no_traces(norms: list[nn.Module]) -> Iterator[None]:
    """A forward may draw random numbers, and reach a real norm through a closure."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    counts = [
        each for norm in norms if (each := norm._buffers.get("num_batches_tracked")) is not None
    ]
    before = [count.clone() for count in counts]
    with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
            for count, value in zip(counts, before, strict=True):
                count.data.copy_(value)


def find_sites(model: nn.Module, is_converted: Callable[[nn.Module], bool]) -> None:
    """Leave with each converted norm its site in either mode, or the reason why it has none."""
    norms = [module for module in model.modules() if is_converted(module)]
    with _no_traces(norms):
        in_evaluation, in_training = (_sites(model, norms, training) for training in (False, True))
    for norm in norms:
        shared = "it is synchronized" if getattr(norm, "_is_synchronized", False) else None
        sites.store(norm, in_evaluation[norm], shared or in_training[norm])
