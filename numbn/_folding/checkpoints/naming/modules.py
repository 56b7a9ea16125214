"""Layers and norms, as sets of named arrays."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ...algebra import Array, FoldError

Arrays: TypeAlias = Mapping[str, Array]
Members: TypeAlias = dict[str, str]  # the keys of one module's arrays, by their last part


@dataclass(frozen=True, kw_only=True)
class ModuleKeys:
    """The arrays that share a path."""

    name: str
    aliases: tuple[str, ...]  # shorter names, which need not be unique
    unknown: tuple[str, ...] = ()  # keys of arrays whose part in the computation is not known


@dataclass(frozen=True, kw_only=True)
class LayerKeys(ModuleKeys):
    weight: str
    bias: str  # where the bias is, or where a new one goes
    kind: str | None = None  # if the framework itself wrote it into the name
    separable: bool = False  # the weight is the second of two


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


def as_arrays(mapping: Mapping[str, ArrayLike]) -> dict[str, Array]:
    arrays = {}
    for key, value in mapping.items():
        if not isinstance(key, str) or isinstance(value, Mapping):
            raise FoldError(f"{key!r}: flatten the weights first, with keys like 'conv/kernel'")
        try:
            arrays[key] = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise FoldError(f"{key!r} does not convert to a NumPy array: {error}") from error
    return arrays


def split_last(name: str) -> tuple[str, str]:
    """Cut a name after its last dot or slash."""
    cut = max(name.rfind("."), name.rfind("/")) + 1
    return name[:cut], name[cut:]


def by_module(arrays: Arrays, collection: str = "") -> dict[str, Members]:
    """Group keys by all but their last part, less what the pattern `collection` matches."""
    modules: dict[str, Members] = defaultdict(dict)
    for key in arrays:
        parent, last = split_last(re.sub(collection, "", key, count=1))
        modules[parent[:-1]][last] = key
    return modules
