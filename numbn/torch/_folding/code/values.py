"""The graph that reading builds, and what is known of the values in it."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from types import EllipsisType, ModuleType, NoneType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import fx, nn

from ..._source import Definition

# Values that lead to no module and to no tensor.
_PLAIN = (
    *(NoneType, EllipsisType, int, float, complex, str, bytes, range, Enum, np.generic),
    *(type, ModuleType, torch.dtype, torch.device, torch.memory_format),
)
MUTABLE = (list, dict, set)
CONTAINERS = (*MUTABLE, tuple, frozenset)
MODULE_LISTS = (nn.Sequential, nn.ModuleList, nn.ParameterList)
MODULE_DICTS = (nn.ModuleDict, nn.ParameterDict)

Place: TypeAlias = tuple[int, str | None]  # an object's id, and an attribute or None for its items


def choice(*values: Any) -> Any:
    """The target of a node that is one of its arguments, or a container or a part of them."""


def unknown(*values: Any) -> Any:
    """The target of a node that may do anything with its arguments."""


@dataclass(frozen=True)
class Starred:
    """The arguments that `*value` or `**value` gives, where their number is not known."""

    value: Any


ARGUMENTS = Starred(None)  # whatever a caller from outside may pass


class Bag:
    """Objects that unknown code has packed up. Any part of a bag may be any of them, or a bag."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self.objects = list(objects)


@dataclass(eq=False)
class Function:
    """A function whose source is at hand, with what its names refer to."""

    tree: Definition
    module: dict[str, Any]  # its global variables
    enclosing: Mapping[str, Any]
    defaults: dict[str, Any]
    owner: str  # the name of the class around it, by which private names are mangled

    def captured(self) -> list[Any]:
        names = {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}
        return [*(self.enclosing.get(name) for name in sorted(names)), *self.defaults.values()]


class Values:
    """Makes nodes. Each node *holds* the objects that it may turn out to be, such as modules."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.optional: set[fx.Node] = set()  # the nodes that may be None
        # The places that the code writes to, each with its object and with what it puts there.
        self.changed: dict[Place, tuple[Any, list[Any]]] = {}
        self.consulted: dict[Place, Any] = {}  # the places that were taken for fixed
        self._held: dict[fx.Node, list[Any]] = {}

    def node(self, op: str, target: Any, args: Any = (), kwargs: Any = None, name: str = "") -> Any:
        args = tuple(map(self._argument, args))
        kwargs = {key: self._argument(value) for key, value in (kwargs or {}).items()}
        return self.graph.create_node(op, target, args, kwargs, name or None)

    def use(self, name: str, *values: Any) -> fx.Node:
        """Record that something called `name` looks at these values, and return its result."""
        return self.node("call_function", unknown, self._nodes_in(values), name=name)

    def either(self, *values: Any, name: str = "") -> Any:
        """Return the one value that all of these are, or else a choice between them."""
        if values and all(value is values[0] for value in values):
            return values[0]
        return self.vague(*values, name=name)

    def vague(self, *values: Any, of: Any = (), name: str = "") -> fx.Node:
        """Return a choice between these values. It also depends on the nodes `of` it."""
        node = self.node("call_function", choice, self._nodes_in((values, of)), name=name)
        if any(v is None or (isinstance(v, fx.Node) and v in self.optional) for v in values):
            self.optional.add(node)
        if values and all(not isinstance(v, fx.Node) or "is_listed" in v.meta for v in values):
            node.meta["is_listed"] = True  # it can be nothing but these values
        if values and all(patterns := [*map(pattern_of, values)]):
            node.meta["pattern"] = "|".join(dict.fromkeys("|".join(patterns).split("|")))
        return self.holding(node, values)

    def holding(self, node: fx.Node, values: Iterable[Any]) -> fx.Node:
        if held := unique(each for value in values for each in self.held(value)):
            self._held[node] = held
        return node

    def held(self, value: Any) -> list[Any]:
        """Return the objects that `value` may be, other than numbers, tensors and the like."""
        if isinstance(value, fx.Node):
            return self._held.get(value, [])
        if isinstance(value, Starred):
            return self.held(value.value)
        return [] if isinstance(value, _PLAIN) else [value]

    def contents(self, *values: Any) -> list[Any]:
        """Return what these values hold, with Python's containers unpacked at any depth."""
        found: dict[int, Any] = {}
        pending = [each for value in values for each in self.held(value)]
        while pending:
            if id(item := pending.pop()) not in found:
                found[id(item)] = item
                if isinstance(item, (*CONTAINERS, Bag)):
                    pending += (each for part in self.parts(item) for each in self.held(part))
        return [item for item in found.values() if not isinstance(item, (*CONTAINERS, Bag))]

    def bag(self, *values: Any) -> Bag | None:
        return Bag(objects) if (objects := self.contents(*values)) else None

    def parts(self, container: Any) -> list[Any]:
        """Return all that indexing `container`, or iterating over it, may give."""
        if isinstance(container, Bag):
            return [container, *container.objects]
        added = self.changed.get((id(container), None), (None, []))[1]
        if isinstance(container, (dict, *MODULE_DICTS)):
            return [*container.keys(), *container.values(), *added]
        if isinstance(container, (*CONTAINERS, *MODULE_LISTS)):
            return [*container, *added]
        if hasattr(container, "__getitem__") or hasattr(container, "__iter__"):
            return [self.bag(*getattr(container, "__dict__", {}).values())]
        return []

    def element(self, value: Any, index: Any = None) -> fx.Node:
        """Return any one item of `value`."""
        parts = [part for each in self.held(value) for part in self.parts(each)]
        is_open = isinstance(value, fx.Node) and "is_listed" not in value.meta
        return self.vague(*parts, *[self.vague()] * is_open, of=(value, index))

    def items(self, value: Any) -> list[Any] | None:
        """Return what iterating over `value` gives, or None if that is not fixed."""
        is_short = not isinstance(value, range) or len(value) <= 1000
        kinds = (*CONTAINERS, *MODULE_LISTS, *MODULE_DICTS, str, range)
        if isinstance(value, kinds) and is_short and (id(value), None) not in self.changed:
            return list(value)
        return None

    def is_fixed(self, value: Any) -> bool:
        """Return whether Python itself can compute with `value`, and gives the same each time."""
        if isinstance(value, CONTAINERS):
            return (id(value), None) not in self.changed and all(
                map(self.is_fixed, self.parts(value))
            )
        if isinstance(value, slice):
            return self.is_fixed((value.start, value.stop, value.step))
        return not isinstance(value, fx.Node | Starred | Bag | Function | torch.Tensor)

    def truth(self, value: Any) -> bool | None:
        """Return how a branch on `value` goes, or None if it may go either way."""
        if isinstance(value, (*_PLAIN, *CONTAINERS, nn.Module, Function)):
            return bool(value)
        self.use("test", value)
        return value.meta.get("truth") if isinstance(value, fx.Node) else None

    def change(self, owner: Any, name: str | None, *values: Any) -> None:
        """Record that `values` go into an attribute of `owner`, or among its items."""
        self.use("store", owner if name is None else None, values)
        kept = [each for each in self.contents(*values) if not isinstance(each, Function)]
        for each in self.held(owner):
            _, earlier = self.changed.get((id(each), name), (None, []))
            objects = unique([*(known for bag in earlier for known in bag.objects), *kept])
            self.changed[id(each), name] = each, [Bag(objects)]

    def consult(self, owner: Any, name: str | None, value: Any) -> Any:
        """Return `value`, which was found in `owner`, or a choice if the code changes it there."""
        place = id(owner), name
        if place in self.changed:
            return self.vague(value, None, *self.changed[place][1], name=name or "")
        if place not in self.consulted:
            self.consulted[place] = owner
            if isinstance(value, CONTAINERS):
                for part in self.parts(value):
                    if isinstance(part, CONTAINERS):
                        self.consult(part, None, part)
            if isinstance(value, (*MUTABLE, *MODULE_LISTS, *MODULE_DICTS)):
                self.consulted[id(value), None] = value
        return value

    def tensor(self, tensor: torch.Tensor) -> fx.Node:
        """Return the node for a tensor that exists already."""
        raise NotImplementedError

    def _argument(self, value: Any) -> Any:
        if isinstance(value, (*_PLAIN, fx.Node)):
            return value
        if type(value) in (tuple, list, torch.Size) and (items := self.items(value)) is not None:
            return tuple(map(self._argument, items))
        return self.vague(value)

    def _nodes_in(self, value: Any) -> list[fx.Node]:
        return list(dict.fromkeys(self._walk(value, set())))

    def _walk(self, value: Any, seen: set[int]) -> Iterator[fx.Node]:
        if isinstance(value, fx.Node):
            yield value
        elif isinstance(value, torch.Tensor):
            yield self.tensor(value)
        elif isinstance(value, Starred):
            yield from self._walk(value.value, seen)
        elif isinstance(value, slice):
            yield from self._walk([value.start, value.stop, value.step], set())
        elif isinstance(value, (*CONTAINERS, Function)) and id(value) not in seen:
            seen.add(id(value))
            for part in value.captured() if isinstance(value, Function) else self.parts(value):
                yield from self._walk(part, seen)


def pattern_of(value: Any) -> str:
    """Return a regular expression for the names that `value` may be. It is empty if any may do."""
    if isinstance(value, str):
        return value if value.isidentifier() or value.isdigit() else ""
    return value.meta.get("pattern", "") if isinstance(value, fx.Node) else ""


def unique(objects: Iterable[Any]) -> list[Any]:
    return list({id(each): each for each in objects}.values())
