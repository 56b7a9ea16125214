"""How each framework names the arrays of its layers and norms."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from ._errors import FoldError
from ._floats import Array

Arrays: TypeAlias = Mapping[str, Array]
Members: TypeAlias = dict[str, str]  # the keys of one module's arrays, by their last part


@dataclass(frozen=True, kw_only=True)
class Module:
    """The arrays that share a path."""

    name: str
    aliases: tuple[str, ...]  # shorter names, which need not be unique
    unknown: tuple[str, ...] = ()  # keys of arrays whose part in the computation is not known


@dataclass(frozen=True, kw_only=True)
class Layer(Module):
    weight: str
    bias: str  # where the bias is, or where a new one goes
    kind: str | None = None  # if the framework itself wrote it into the name
    separable: bool = False  # the weight is the second of two


@dataclass(frozen=True, kw_only=True)
class Norm(Module):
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
    layers: dict[str, Layer] = field(default_factory=dict)
    norms: dict[str, Norm] = field(default_factory=dict)


def take_inventory(arrays: Arrays, labels: Mapping[str, str], framework: str | None) -> Inventory:
    """Find the layers and norms. `labels` holds the names that Keras keeps beside the paths."""
    found = []
    for name in [framework] if framework else FRAMEWORKS:
        inventory = Inventory(name)
        for module in _FINDERS[name](arrays, labels):
            if isinstance(module, Layer):
                inventory.layers[module.name] = module
            else:
                inventory.norms[module.name] = module
        if inventory.norms:
            found.append(inventory)
    if not found:
        raise FoldError(
            f"found no batch norm: no arrays are named as {framework or ', '.join(FRAMEWORKS)} "
            "would name a running mean and variance. Are the weights folded already?"
        )
    # nnabla and Flax both call the statistics mean and var, but name their weights differently.
    found = [inventory for inventory in found if inventory.layers] or found
    if len(found) > 1:
        names = " and ".join(inventory.framework for inventory in found)
        raise FoldError(f"the names fit {names}: state the framework")
    return found[0]


def renumbering(inventory: Inventory, removed: set[str]) -> dict[str, str]:
    """Return the new paths of the norms that stay, in the order in which they can be moved.

    Keras finds a layer by its class and its count among its siblings, so no gap may remain.
    """
    siblings = defaultdict(list)
    if inventory.framework == "keras" and removed:
        for name in inventory.norms:
            if name not in removed and (match := _KERAS_NORM.fullmatch(name)):
                siblings[match[1]].append((int(match[2] or 0), name))
    moves = {
        name: f"{stem}_{count}" if count else stem
        for stem, numbered in siblings.items()
        for count, (_, name) in enumerate(sorted(numbered))
    }
    return {old: new for old, new in moves.items() if old != new}


def split_last(name: str) -> tuple[str, str]:
    """Cut a name after its last dot or slash."""
    cut = max(name.rfind("."), name.rfind("/")) + 1
    return name[:cut], name[cut:]


@dataclass(frozen=True)
class _Names:
    """What a framework calls the arrays of a module."""

    weight: str
    bias: str
    gamma: str
    beta: str
    mean: str
    var: str
    counter: str = ""
    optional: str = "^$"  # a pattern for the part of a path that users may leave out
    collection: str = "^$"  # a pattern for the part of a key that is not the module's path
    kinds: Mapping[str, str] = field(default_factory=dict)  # by the last part of the path


def _find_by_names(names: _Names, arrays: Arrays, _: Mapping[str, str]) -> Iterator[Layer | Norm]:
    for path, members in _group(arrays, names.collection).items():
        aliases = (re.sub(names.optional, "", path),)
        if names.mean in members and names.var in members:
            known = (names.gamma, names.beta, names.mean, names.var, names.counter)
            yield Norm(
                name=path,
                aliases=aliases,
                unknown=tuple(key for part, key in members.items() if part not in known),
                gamma=members.get(names.gamma),
                beta=members.get(names.beta),
                mean=members[names.mean],
                var=members[names.var],
                keys=tuple(members.values()),
            )
        elif (weight := members.get(names.weight)) and arrays[weight].ndim > 1:
            known_parts = (names.weight, names.bias)
            yield Layer(
                name=path,
                aliases=aliases,
                unknown=tuple(key for part, key in members.items() if part not in known_parts),
                weight=weight,
                bias=members.get(names.bias, weight.removesuffix(names.weight) + names.bias),
                kind=names.kinds.get(path.rpartition("/")[2]),
            )


_KERAS_NORM = re.compile(r"(.*/batch_normalization)(?:_(\d{1,9}))?")
_KERAS_KINDS = {
    r"(separable_)?conv\dd": "conv",
    r"conv\dd_transpose": "deconv",
    r"depthwise_conv\dd": "depthwise",
    r"dense": "affine",
}


def _find_keras(arrays: Arrays, labels: Mapping[str, str]) -> Iterator[Layer | Norm]:
    """Keras 3 numbers a layer's arrays, so only their shapes and its class tell what they are."""
    for group, members in _group(arrays).items():
        path, _, last = group.rpartition("/")
        keys = [members.get(str(index), "") for index in range(len(members))]
        if last != "vars" or not all(keys):
            continue
        leaf = path.rpartition("/")[2]
        aliases = (labels.get(path, leaf), leaf)
        shapes = [arrays[key].shape for key in keys]
        if len(shapes[0]) > 1:
            separable = leaf.startswith("separable_conv") and len(keys) > 1
            kinds = (k for cls, k in _KERAS_KINDS.items() if re.fullmatch(rf"{cls}(_\d+)?", leaf))
            yield Layer(
                name=path,
                aliases=aliases,
                unknown=tuple(keys[2 + separable :]),
                weight=keys[separable],
                bias=f"{group}/{1 + separable}",
                kind=next(kinds, None),
                separable=separable,
            )
        elif len(set(shapes)) == 1 and len(shapes[0]) == 1:
            # Two vectors might as well be the gamma and beta of a layer norm.
            named_so = re.search(r"batch_?norm|(?<![a-z])bn", leaf)
            if len(keys) in (3, 4) or (len(keys) > 1 and named_so):
                keys, unknown = keys[:4], keys[4:]
                yield Norm(
                    name=path,
                    aliases=aliases,
                    unknown=tuple(unknown),
                    gamma=keys[0] if len(keys) == 4 else None,
                    beta=keys[1] if len(keys) == 4 else None,
                    gamma_or_beta=keys[0] if len(keys) == 3 else None,
                    mean=keys[-2],
                    var=keys[-1],
                    keys=tuple(keys),
                )


def _group(arrays: Arrays, collection: str = "^$") -> dict[str, Members]:
    """Group keys by all but their last part."""
    modules: dict[str, Members] = defaultdict(dict)
    for key in arrays:
        parent, last = split_last(re.sub(collection, "", key, count=1))
        modules[parent[:-1]][last] = key
    return modules


_PYTORCH = _Names(
    weight="weight",
    bias="bias",
    gamma="weight",
    beta="bias",
    mean="running_mean",
    var="running_var",
    counter="num_batches_tracked",
    optional=r"^(.*/)?((module|_orig_mod)\.)*",
)
_CHAINER = _Names(
    weight="W", bias="b", gamma="gamma", beta="beta", mean="avg_mean", var="avg_var", counter="N"
)
_NNABLA = _Names(
    weight="W",
    bias="b",
    gamma="gamma",
    beta="beta",
    mean="mean",
    var="var",
    optional=r"/(bn|conv|deconv|depthwise_conv|affine)$",
    kinds={"conv": "conv", "deconv": "deconv", "depthwise_conv": "depthwise", "affine": "affine"},
)
_FLAX = _Names(
    weight="kernel",
    bias="bias",
    gamma="scale",
    beta="bias",
    mean="mean",
    var="var",
    collection=r"(?<![^./])(params|batch_stats)[./]",
)
_FINDERS: dict[str, Callable[[Arrays, Mapping[str, str]], Iterator[Layer | Norm]]] = {
    "pytorch": partial(_find_by_names, _PYTORCH),
    "chainer": partial(_find_by_names, _CHAINER),
    "nnabla": partial(_find_by_names, _NNABLA),
    "keras": _find_keras,
    "flax": partial(_find_by_names, _FLAX),
}
FRAMEWORKS = tuple(_FINDERS)
