"""Stand-ins for tensors and modules, on which any `forward` can be run for its data flow alone.

They need not be faithful, since they serve only a prediction. So a question about a tensor gets a
plausible answer, where a tracer would have to give up.
"""

import copy
import dis
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from . import readers

_RANK = 4
_REACH = 2  # how many objects deep a module's other attributes get twins


def _unpacked(default: int) -> int:
    """How many values the statement that is iterating over a stand-in expects."""
    frame = sys._getframe(2)
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset == frame.f_lasti and instruction.opname == "UNPACK_SEQUENCE":
            return instruction.argval
    return default


class Size(int):
    """It equals whatever it is checked against."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return True

    def __ne__(self, other: object) -> bool:
        return False


class Shape(tuple[int, ...]):
    __eq__, __ne__, __hash__ = Size.__eq__, Size.__ne__, tuple.__hash__

    def __getitem__(self, index: Any) -> Any:
        return Shape(super().__getitem__(index)) if isinstance(index, slice) else Size(8)

    def __iter__(self) -> Iterator[int]:
        return iter([Size(8)] * _unpacked(len(self)))


_SHAPE = Shape([8] * _RANK)
_ANSWERS = {
    "shape": _SHAPE,
    "ndim": Size(_RANK),
    "dim": Size(_RANK),
    "numel": Size(8**_RANK),
    "__len__": 8,
}
_ANSWERS |= {
    "stride": _SHAPE,
    "dtype": torch.float32,
    "device": torch.device("meta"),
    "is_cuda": False,
}

Reader = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Symbol(Tensor):
    """Any tensor. Every call on one goes to `read`, and a branch on one takes its `truth`."""

    read: Reader
    truth: bool
    budget = 5_000  # of calls in one forward. Its answers never change, so a loop may never end

    @classmethod
    def spend(cls) -> None:
        cls.budget -= 1
        if cls.budget < 0:
            raise RuntimeError("this forward does not come to an end on stand-ins")

    @classmethod
    def fresh(cls) -> Any:
        return Tensor._make_subclass(cls, torch.empty(0, device="meta"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        cls.spend()
        if func not in readers.QUESTIONS:
            return cls.read(func, args, kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name == "size":
            return Size(8) if args[1:] or kwargs else _SHAPE
        return _ANSWERS.get(name, True)

    def __iter__(self) -> Iterator[Any]:
        return iter([self[n] for n in range(_unpacked(2))])

    def __bool__(self) -> bool:
        self.spend()
        return self.truth

    def __float__(self) -> float:
        self.spend()
        return 1.0

    def __int__(self) -> int:
        self.spend()
        return 1

    def __hash__(self) -> int:
        return id(self)

    __index__ = item = __int__

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "Symbol"

    def __format__(self, _: str) -> str:
        return "Symbol"


@functools.cache
def _without_finalizer(kind: type) -> type:
    return (
        type(kind.__name__, (kind,), {"__del__": lambda _: None})
        if hasattr(kind, "__del__")
        else kind
    )


def stand_in(value: Any, symbol: type[Symbol], made: dict[int, Any], reach: int = _REACH) -> Any:
    """A module's twin, which holds symbols for tensors and which its forward is free to change."""
    twin: Any
    if id(value) in made:
        return made[id(value)]
    if isinstance(value, Tensor):
        return made.setdefault(id(value), symbol.fresh())
    is_module = isinstance(value, nn.Module) and not isinstance(value, torch.jit.ScriptModule)
    kind: Any = type(value)
    is_ordinary = kind.__new__ is object.__new__ and not isinstance(value, nn.Module)
    is_whole = hasattr(value, "__dict__") and not hasattr(value, "__slots__")
    is_object = is_whole and (is_ordinary or kind is SimpleNamespace)

    def inner(member: Any) -> Any:
        return stand_in(member, symbol, made, _REACH if is_module else reach - is_object)

    if is_module or (is_object and reach):
        kind = _without_finalizer(kind)
        twin = made[id(value)] = object.__new__(kind) if is_module else kind.__new__(kind)
        vars(twin).update({name: inner(each) for name, each in vars(value).items()})
        return twin
    if isinstance(value, MethodType):
        return MethodType(value.__func__, inner(value.__self__))
    if type(value) is functools.partial:
        return functools.partial(inner(value.func), *inner(value.args), **inner(value.keywords))
    if type(value) is tuple:
        return tuple(map(inner, value))
    if not isinstance(value, list | deque | dict | set):
        return value
    twin = made[id(value)] = copy.copy(value)
    if not isinstance(value, set):
        for key, member in list(value.items() if isinstance(value, dict) else enumerate(value)):
            twin[key] = inner(member)
    return twin
