"""Layers and norms, as sets of named arrays."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ...algebra import Array

Arrays: TypeAlias = Mapping[str, Array]  # of which only the shapes are used
Members: TypeAlias = dict[str, str]  # the keys of one module's arrays, by their last part


@dataclass(frozen=True, kw_only=True)
class ModuleKeys:
    """The arrays that share a path."""

    name: str
    aliases: tuple[str, ...]  # shorter names, which need not be unique
    label: str | None = None  # the own name of a Keras layer, which is also an alias
    unknown: tuple[str, ...] = ()  # keys of arrays whose part in the computation is not known


@dataclass(frozen=True, kw_only=True)
class LayerKeys(ModuleKeys):
    weight: str
    bias: str  # where the bias is, or where a new one goes
    kind: str | None = None  # if the framework itself wrote it into the name
    separable: bool = False  # the weight is the second of two
    inner: tuple[str, ...] = ()  # keys of the arrays further down its path, such as LoRA factors

    def unknown_besides(self, norm_keys: Container[str]) -> tuple[str, ...]:
        """Return all of its arrays that play an unknown part. A norm may lie inside its layer."""
        return self.unknown + tuple(key for key in self.inner if key not in norm_keys)


@dataclass(frozen=True, kw_only=True)
class NormKeys(ModuleKeys):
    mean: str
    var: str
    gamma: str | None = None
    beta: str | None = None
    gamma_or_beta: str | None = None  # Keras stores either one in the same place
    keys: tuple[str, ...]


@dataclass
class Inventory:
    """The layers and norms among some arrays, by their full names."""

    framework: str
    layers: dict[str, LayerKeys] = field(default_factory=dict)
    norms: dict[str, NormKeys] = field(default_factory=dict)


def split_last(name: str) -> tuple[str, str]:
    """Cut a name after its last dot or slash."""
    cut = max(name.rfind("."), name.rfind("/")) + 1
    return name[:cut], name[cut:]


def by_module(arrays: Arrays, plain: Callable[[str], str] = str) -> dict[str, Members]:
    """Group keys by all but the last part of their `plain` form."""
    modules: dict[str, Members] = defaultdict(dict)
    for key in arrays:
        parent, last = split_last(plain(key))
        modules[parent[:-1]][last] = key
    return modules


def keys_under(modules: Mapping[str, Members]) -> Callable[[str], tuple[str, ...]]:
    """Return a function that lists the keys of all the modules inside the one at some path."""
    paths = sorted(modules)

    def inside(path: str) -> tuple[str, ...]:
        # In sorted order, "." and "/" come directly before "0".
        start, end = bisect_left(paths, f"{path}."), bisect_left(paths, f"{path}0")
        inner = paths[start:end] if path else filter(None, paths)
        return tuple(key for module in inner for key in modules[module].values())

    return inside
