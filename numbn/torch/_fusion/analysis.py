"""Predicting what will read each norm's output, by running the model's code on symbols."""

import contextlib
import functools
import inspect
import itertools
import random
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from . import readers, sites
from .sites import Path, Site
from .symbols import Symbol, stand_in

_UNREACHED = "no forward that could be followed calls it"
_IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|div|pow)__")
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


@dataclass(eq=False)
class _Output:
    """One call of a norm, and what has become of its output or of a sum with that."""

    norm: nn.Module
    calls: list[nn.Module]  # the modules that were being called, from the outermost
    passed: list[nn.Module] = field(default_factory=list)
    sources: list[Any] = field(default_factory=list)  # the norm's input, and the residual
    has_residual: bool = False
    activated: readers.Activated | None = None
    shared: int = 0  # how many of `calls` were still running at the activation
    obstacle: str = ""


def _symbols(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    seen = set() if seen is None else seen
    if isinstance(value, Symbol):
        yield value
    elif isinstance(value, list | tuple | dict) and id(value) not in seen:
        seen.add(id(value))
        for member in (
            dict.values(value)
            if isinstance(value, dict)
            else tuple.__iter__(value)
            if isinstance(value, tuple)
            else value
        ):
            yield from _symbols(member, seen)
    elif hasattr(type(value), "__dataclass_fields__"):
        yield from _symbols(getattr(value, "__dict__", None), seen)


def _output_of(symbol: Any) -> _Output | None:
    return vars(symbol).get("output")


class _Run:
    """The model in one mode. A module whose forward fails is passed over, and its children are
    then run on their own."""

    def __init__(self, model: nn.Module, training: bool, truth: bool) -> None:
        self.symbol: Any = type("Symbol", (Symbol,), {"read": self._read, "truth": truth})
        made: dict[int, Any] = {}
        self.root = stand_in(model, self.symbol, made)
        self.twins = {module: made[id(module)] for module in model.modules() if id(module) in made}
        self.outputs: dict[nn.Module, list[_Output]] = defaultdict(list)
        self.failed: set[nn.Module] = set()
        self._calls: list[nn.Module] = []
        self._called: set[nn.Module] = set()
        self.with_norms: set[nn.Module] = set()
        for twin in self.twins.values():
            vars(twin).update({name: {} for name in _HOOKS}, training=training)
            vars(twin)["_compiled_call_impl"] = functools.partial(self._call, twin)
        self._holds_norms(self.root)

        for twin in self.twins.values():
            if (
                twin in self.with_norms
                and twin not in self._called
                and not isinstance(twin, _BatchNorm)
            ):
                self._call_alone(twin)
        if isinstance(self.root, _BatchNorm):
            self._call_alone(self.root)

    def _holds_norms(self, module: nn.Module) -> bool:
        if any([isinstance(module, _BatchNorm), *map(self._holds_norms, module.children())]):
            self.with_norms.add(module)
        return module in self.with_norms

    def _call_alone(self, module: nn.Module) -> None:
        if type(module).forward is nn.Module.forward:  # a container
            return
        with contextlib.suppress(TypeError, ValueError):  # its forward has no signature
            parameters = [
                each
                for each in inspect.signature(module.forward).parameters.values()
                if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
            ]
            count = max(sum(each.default is each.empty for each in parameters), bool(parameters))
            self._block(
                self._call(module, *(self.symbol.fresh() for _ in range(count))), "is returned"
            )

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outputs = [output for output in map(_output_of, _symbols((args, kwargs))) if output]
        if not outputs and module not in self.with_norms and len(args) == 1 and not module._modules:
            return self.symbol.fresh()
        self._called.add(module)
        self._calls.append(module)
        for output in outputs:
            if not output.activated:
                output.passed.append(module)
        try:
            if isinstance(module, _BatchNorm) and not _has_own_forward(module):
                self._block((args, kwargs), "is read by another norm")
                return self._normalized(module, *args[:1])
            result = getattr(type(module), "_converted_from", type(module)).forward(
                module, *args, **kwargs
            )
            self._block(vars(module), f"is kept by {type(module).__name__}")
            return result
        except Exception:  # it comes from the user's code
            self.failed.add(module)
            self._block((args, kwargs), f"is read by {type(module).__name__}")
            return self.symbol.fresh()
        finally:
            self._calls.pop()

    def _normalized(self, norm: nn.Module, *x: Any) -> Any:
        symbol = self.symbol.fresh()
        vars(symbol)["output"] = output = _Output(norm, list(self._calls), sources=[*x])
        self.outputs[norm].append(output)
        return symbol

    def _block(self, value: Any, why: str) -> None:
        for output in map(_output_of, _symbols(value)):
            if output and not output.obstacle:
                output.obstacle = f"its output {why}"

    def _changed(self, symbol: Any) -> None:
        for output in itertools.chain(*self.outputs.values()):
            if not output.activated and any(symbol is each for each in output.sources):
                output.obstacle = "its input or its residual is changed in place meanwhile"

    def _read(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = (
            getattr(getattr(func, "__self__", None), "__name__", "")
            if func.__name__ == "__get__"
            else func.__name__
        )
        first = args[0] if args and isinstance(args[0], Symbol) else None
        output = None if first is None else _output_of(first)
        if readers.passes_on(func, args, kwargs):
            return first
        if is_in_place := first is not None and bool(
            kwargs.get("inplace") or _IN_PLACE.fullmatch(name)
        ):
            self._changed(first)
        if output and not output.activated and (asked := readers.activation_in(func, args, kwargs)):
            pairs = zip(output.calls, self._calls, strict=False)
            output.activated = asked
            output.shared = next(
                (n for n, (a, b) in enumerate(pairs) if a is not b),
                min(len(output.calls), len(self._calls)),
            )
            if not asked.is_in_place:
                return self.symbol.fresh()
            del vars(first)["output"]
            return first
        is_sum = readers.sum_in(func, args, kwargs) is not None
        if is_sum and (total := self._sum(is_in_place, *args)) is not None:
            return total

        self._block((args, kwargs), f"is read by {name.strip('_')}")
        if is_in_place:
            return first
        norm = self._calls[-1] if self._calls else None
        if name == "batch_norm" and isinstance(norm, _BatchNorm):
            return self._normalized(norm, *args[:1])
        return self.symbol.fresh()

    def _sum(self, is_in_place: bool, left: Any, right: Any) -> Any:
        """The sum's symbol, if a norm can take it in. Of two, or in place, only the left can."""
        for own, other in [(left, right), (right, left)][: 1 if is_in_place else 2]:
            output = _output_of(own) if isinstance(own, Symbol) else None
            if (
                output
                and own is not other
                and not (output.obstacle or output.activated or output.has_residual)
            ):
                output.has_residual = True
                output.sources.append(other)
                self._block(other, "is added to that of another norm, which takes in the sum")
                if is_in_place:
                    return own
                total = self.symbol.fresh()
                vars(total)["output"] = output
                vars(own)["output"] = _Spent(output)
                return total
        return None


class _Spent:
    """A norm's output after it has gone into a sum. Whatever reads it now is a second reader."""

    activated = has_residual = True

    def __init__(self, output: _Output) -> None:
        self._output = output

    @property
    def obstacle(self) -> str:
        return self._output.obstacle

    @obstacle.setter
    def obstacle(self, why: str) -> None:
        self._output.obstacle = why


def _has_own_forward(norm: nn.Module) -> bool:
    forward = getattr(type(norm), "_converted_from", type(norm)).forward
    return not forward.__module__.startswith(("torch.nn.", "numbn."))


def _site(output: _Output) -> Site | str:
    if output.obstacle or not output.activated:
        return output.obstacle or "no activation reads its output"
    if not output.shared:
        return "its activation lies outside every module that calls it"
    owner, *between = output.calls[output.shared - 1 :]
    paths: dict[nn.Module, Path] = {
        module: tuple(name.split(".")) if name else () for name, module in owner.named_modules()
    }
    if output.norm not in paths:
        return "it is no part of the module that calls it"
    others = dict.fromkeys(each for each in (*between[:-1], *output.passed) if each in paths)
    passed = tuple((paths[each], type(each).__name__) for each in others)
    name, slope, _ = output.activated
    return Site(
        name,
        slope,
        output.has_residual,
        type(owner).__name__,
        len(between),
        paths[output.norm],
        passed,
    )


def _sites(model: nn.Module, norms: list[nn.Module], training: bool) -> dict[nn.Module, Site | str]:
    """If a forward fails, it may be for a branch on a tensor: then the other side gets a try."""
    found: dict[nn.Module, Site | str] = dict.fromkeys(norms, _UNREACHED)
    for truth in (False, True):
        run = _Run(model, training, truth)
        for norm in norms:
            each = [_site(output) for output in run.outputs.get(run.twins.get(norm), ())]  # type: ignore[arg-type]
            if each and (
                found[norm] == _UNREACHED
                or (isinstance(found[norm], str) and not isinstance(each[0], str))
            ):
                found[norm] = (
                    each[0]
                    if len(set(each)) == 1
                    else "it is called more than once, and differently"
                )
        if not run.failed & run.with_norms:
            break
    return found


@contextlib.contextmanager
def _no_traces() -> Iterator[None]:
    state = random.getstate()
    with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            yield
        finally:
            random.setstate(state)


def find_sites(model: nn.Module, is_converted: Callable[[nn.Module], bool]) -> None:
    """Leave with each converted norm its site in either mode, or the reason why it has none."""
    norms = [module for module in model.modules() if is_converted(module)]
    with _no_traces():
        in_evaluation, in_training = (_sites(model, norms, training) for training in (False, True))
    for norm in norms:
        shared = "it is synchronized" if getattr(norm, "_is_synchronized", False) else None
        sites.store(norm, in_evaluation[norm], shared or in_training[norm])
