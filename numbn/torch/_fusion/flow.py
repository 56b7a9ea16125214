"""Running a model's code on symbols, to see what becomes of each norm's output."""

import contextlib
import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from . import readers
from .symbols import Symbol, stand_in

_IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|div|pow)__")
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


@dataclass(eq=False)
class Output:
    """One call of a norm, and what has become of its output or of a sum with that."""

    calls: list[nn.Module]  # the modules that were being called, from the outermost to the norm
    latest: Any  # the symbol that an activation would have to read
    passed: list[nn.Module] = field(default_factory=list)  # the modules that were given it
    has_residual: bool = False
    activated: readers.Activated | None = None
    shared: int = 0  # how many of `calls` were still running at the activation
    obstacle: str = ""

    def awaits(self, symbol: Any) -> bool:
        return symbol is self.latest and not (self.activated or self.obstacle)


def _symbols(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, Symbol):
        yield value
    elif id(value) not in seen:
        if is_dataclass(value) and not isinstance(value, type):
            value = getattr(value, "__dict__", {})
        if isinstance(value, list | tuple | dict):
            seen.add(id(value))
            for member in value.values() if isinstance(value, dict) else value:
                yield from _symbols(member, seen)


def _name_of(func: Any) -> str:
    """A property is called through its `__get__`."""
    return (func.__self__ if func.__name__ == "__get__" else func).__name__


def _own_forward(module: nn.Module) -> Any:
    return getattr(type(module), "_converted_from", type(module)).forward


class Flow:
    """The model in one mode, where every branch on a tensor takes one `truth`.

    A module whose forward fails is passed over, and its children are then run on their own.
    """

    def __init__(self, model: nn.Module, training: bool, truth: bool) -> None:
        self._symbol: Any = type("Symbol", (Symbol,), {"read": self._read, "truth": truth})
        made: dict[int, Any] = {}
        root = stand_in(model, self._symbol, made)
        self._twins = {module: made[id(module)] for module in model.modules() if id(module) in made}
        self._outputs: dict[nn.Module, list[Output]] = defaultdict(list)  # by their norm
        self._output_in: dict[Any, Output] = {}
        self._made_from: dict[Any, list[Output]] = defaultdict(list)  # an input or a residual
        self._calls: list[nn.Module] = []
        self._called: set[nn.Module] = set()
        self._with_norms: set[nn.Module] = set()
        self.is_complete = True

        self._holds_norms(root)
        for twin in self._twins.values():
            vars(twin).update({name: {} for name in _HOOKS}, training=training)
            vars(twin)["_compiled_call_impl"] = functools.partial(self._call, twin)
        for twin in self._twins.values():
            is_parent = twin in self._with_norms and not isinstance(twin, _BatchNorm)
            if twin not in self._called and (is_parent or twin is root):
                self._call_alone(twin)

    def outputs_of(self, norm: nn.Module) -> list[Output]:
        """They speak of the modules' stand-ins."""
        return self._outputs[self._twins[norm]] if norm in self._twins else []

    def _holds_norms(self, module: nn.Module) -> bool:
        if any([isinstance(module, _BatchNorm), *map(self._holds_norms, module.children())]):
            self._with_norms.add(module)
        return module in self._with_norms

    def _call_alone(self, module: nn.Module) -> None:
        """With a symbol for each argument that it requires, and at least for the first."""
        if type(module).forward is nn.Module.forward:  # a container
            return
        self._symbol.budget = Symbol.budget
        with contextlib.suppress(TypeError, ValueError):  # its forward has no signature
            parameters = inspect.signature(module.forward).parameters.values()
            positional = [each for each in parameters if each.kind <= each.VAR_POSITIONAL]
            count = max(sum(each.default is each.empty for each in positional), bool(positional))
            result = self._call(module, *(self._symbol.fresh() for _ in range(count)))
            self._block(result, "is returned")

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outputs, kind = self._outputs_among((args, kwargs)), type(module).__name__
        self._symbol.spend()
        matters = outputs or any(each in self._made_from for each in _symbols(args, set()))
        if len(args) == 1 and not (matters or module in self._with_norms or module._modules):
            return self._symbol.fresh()
        budget, self._symbol.budget = self._symbol.budget, Symbol.budget
        self._called.add(module)
        self._calls.append(module)
        for output in outputs:
            output.passed += [module] * (not output.activated)
        try:
            forward = _own_forward(module)
            if isinstance(module, _BatchNorm) and forward.__module__.startswith(
                ("torch.", "numbn.")
            ):
                return self._normalize(*args, **kwargs)
            result = forward(module, *args, **kwargs)
            self._block(vars(module), f"is kept by {kind}")
            return result
        except Exception:  # it comes from the user's code
            self.is_complete &= module not in self._with_norms
            self._block((args, kwargs), f"is read by {kind}")
            return self._symbol.fresh()
        finally:
            self._calls.pop()
            self._symbol.budget = budget

    def _normalize(self, input: Any, residual: Any = None, mask: Any = None) -> Any:
        self._block((input, residual), "is read by another norm")
        output = Output(list(self._calls), y := self._symbol.fresh())
        if residual is not None or mask is not None:
            output.obstacle = "it is called with a residual or a mask of its own"
        self._outputs[self._calls[-1]].append(output)
        self._output_in[y] = output
        self._made_from[input].append(output)
        return y

    def _read(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What a function of PyTorch's returns, where some argument is a symbol."""
        name, first = _name_of(func), args[0] if args and isinstance(args[0], Symbol) else None
        if readers.passes_on(func, args, kwargs):
            return first
        if name == "batch_norm" and self._calls and isinstance(self._calls[-1], _BatchNorm):
            return self._normalize(first)

        is_in_place = first is not None and bool(kwargs.get("inplace") or _IN_PLACE.fullmatch(name))
        result = first if is_in_place else self._symbol.fresh()
        for output in self._made_from.get(result, ()):
            if not output.activated:
                output.obstacle = "its input or its residual is changed in place meanwhile"
        is_sum = readers.sum_in(func, args, kwargs) is not None
        if not (self._add(result, *args) if is_sum else self._activate(result, func, args, kwargs)):
            self._block((args, kwargs), f"is read by {name.strip('_')}")
        return result

    def _activate(self, result: Any, func: Any, args: Any, kwargs: Any) -> bool:
        asked = readers.activation_in(func, args, kwargs)
        if not (asked and (output := self._output_in.get(args[0])) and output.awaits(args[0])):
            return False
        output.activated = asked
        for before, now in zip(output.calls, self._calls, strict=False):
            if before is not now:
                break
            output.shared += 1
        self._output_in.pop(result, None)  # in place, it is no longer the norm's output
        return True

    def _add(self, total: Any, left: Any, right: Any) -> bool:
        """Can a norm take in this sum? Of two, or in place, only the left can."""
        for own, other in [(left, right), (right, left)][: 1 if total is left else 2]:
            output = self._output_in.get(own)
            if output and output.awaits(own) and own is not other and not output.has_residual:
                self._block(other, "is added to that of another norm, which takes in the sum")
                output.has_residual, output.latest = True, total
                self._output_in[total] = output
                self._made_from[other].append(output)
                return True
        return False

    def _outputs_among(self, value: Any) -> list[Output]:
        return [self._output_in[each] for each in _symbols(value, set()) if each in self._output_in]

    def _block(self, value: Any, why: str) -> None:
        for output in self._outputs_among(value):
            output.obstacle = output.obstacle or f"its output {why}"
