"""Replacing methods on one module, so that its class stays what it was.

A replacement is a bound method in the module's `__dict__`, and a shallow copy of that would still
call the original module. So the methods that copy a module are replaced too.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from ._private import REPLICATE

SETTINGS = "_numbn"  # the attribute of each module that `convert` has taken
VERSION = 1  # of `Settings`, which pickles hold

_replacements: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


class Settings(NamedTuple):
    """What decides, with its class, which methods a module is given. It is stored as a tuple."""

    version: int = VERSION
    fuse: bool = False
    is_frozen: bool = False
    norms: tuple[str, ...] = ()  # below it, whose sites in its methods are fused


def settings_of(module: nn.Module) -> Settings:
    return Settings(*vars(module).get(SETTINGS, ()))


def replace(module: nn.Module, methods: Mapping[str, Callable[..., Any]]) -> None:
    """Give `module` these methods instead of any from before. Those that others have set stay."""
    restore(module)
    for name, function in {**methods, REPLICATE: _replicate}.items() if methods else ():
        _replacements.add(function)
        vars(module).setdefault(name, MethodType(function, module))


def restore(module: nn.Module) -> None:
    for name in replaced_in(vars(module)):
        del vars(module)[name]


def is_replaced(module: nn.Module, name: str) -> bool:
    return _is_ours(name, vars(module).get(name))


def is_current(module: nn.Module, name: str) -> bool:
    """Return whether a method from `standing_for` is in place, and still runs its new code."""
    own = getattr(type(module), name, None)
    return is_replaced(module, name) and getattr(vars(module)[name], "__wrapped__", None) is own


def replaced_in(attributes: Mapping[str, Any]) -> list[str]:
    return [name for name, value in attributes.items() if _is_ours(name, value)]


def _is_ours(name: str, value: Any) -> bool:
    """A tool that wraps `forward` keeps ours under another name, and that one is left to it."""
    is_replacement = type(value) is MethodType and value.__func__ in _replacements
    return is_replacement and name == value.__name__


def _replicate(self: nn.Module) -> nn.Module:
    """Make one of `nn.DataParallel`'s replicas, which must call its own methods."""
    replica = getattr(type(self), REPLICATE)(self)
    for name in replaced_in(vars(replica)):
        vars(replica)[name] = MethodType(vars(replica)[name].__func__, replica)
    return replica


_replicate.__name__ = REPLICATE


@functools.lru_cache(maxsize=1024)
def standing_for(original: FunctionType, name: str, new: Callable[..., Any]) -> FunctionType:
    """Return a method that runs `new` for as long as the class's method is `original`.

    It looks like `original` to TorchScript, which reads that one's source. TorchScript looks the
    names of that source up in this one's globals and closure, hence the odd names here.
    """
    _numbn_parts = getattr, type, original, original.__code__, name, new

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        attribute, type_of, expected, code, key, function = _numbn_parts
        current = attribute(type_of(self), key, expected)  # a scripted module's class has none
        is_same = current is expected and current.__code__ is code  # notebooks reload code in place
        return (function if is_same else current)(self, *args, **kwargs)

    names = original.__globals__
    if {*original.__code__.co_freevars} - {"__class__"}:
        cells = zip(original.__code__.co_freevars, original.__closure__ or (), strict=True)
        names = names | {key: cell.cell_contents for key, cell in cells if _is_filled(cell)}
    # The compiler limits how often it compiles one code object, so each method gets its own.
    copy = FunctionType(method.__code__.replace(), names, closure=method.__closure__)
    functools.update_wrapper(copy, original)
    copy.__name__ = name
    return copy


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()  # an empty cell compares without a look at the other's contents
