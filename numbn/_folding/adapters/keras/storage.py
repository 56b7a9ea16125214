"""Where a file keeps each layer's weights. Keras has two layouts.

Making a `Storage` sets the `weights` of a model's layers, and `tree` lays them out again.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ...algebra import FoldError
from .hdf5 import Group, Weight, text
from .topology import WEIGHTED, Layer, Model

_ATTRIBUTE_BYTES = 60_000  # HDF5 allows 64 KiB, so Keras cuts a longer list of names into pieces


def misfit(problem: str) -> FoldError:
    return FoldError(f"its config does not fit its weights: {problem}")


class Storage(ABC):
    @abstractmethod
    def tree(self) -> Group:
        """Return the weights file of the model as it is now, without the optimizer's state."""

    def follows(self, model: Model, order: list[Layer]) -> bool:
        """Tell whether the weights can be laid out for this new `order` of a model's layers."""
        return True


class ByPosition(Storage):
    """An archive names a layer by its class and its count among its siblings: `conv2d_1`."""

    def __init__(self, model: Model, root: Group) -> None:
        self._model = model
        self._groups = {model.owner: root}
        # Keras 2.13 walked another attribute first.
        old = "_layer_checkpoint_dependencies"
        self._list = old if old in root.members else "layers"
        self._find(model)
        self._old_paths = dict(self._paths(model, ""))

    def tree(self) -> Group:
        return self._group(self._model.owner, self._model)

    def moves(self) -> dict[str, str]:
        """Return the new path of each layer by its old one, which its assets must follow."""
        return {self._old_paths[layer]: path for layer, path in self._paths(self._model, "")}

    def _find(self, model: Model) -> None:
        listed, keys = self._groups[model.owner].group(self._list), dict(_keys(model))
        if extra := listed.members.keys() - keys.values():
            raise misfit(f"{model.owner.name!r} has no layer for {min(extra)!r}")
        for layer, key in keys.items():
            self._groups[layer] = listed.group(key)
            label = listed.group(f"{key}/vars").attributes.get("name", layer.name)
            if (label := text(label)) != layer.name:
                raise misfit(f"in the place of {layer.path!r} are those of {label!r}")
            layer.holds_layers = bool(listed.group(key).members.keys() - {"vars", "seed_generator"})
            own = listed.group(f"{key}/layer/vars" if layer.inner else f"{key}/vars")
            numbered = [own.weight(str(index)) for index in range(len(own.members))]
            if layer.body:
                self._find(layer.body)
            elif all(weight is not None for weight in numbered):
                layer.weights = [weight for weight in numbered if weight is not None]

    def _group(self, layer: Layer, body: Model | None) -> Group:
        old = self._groups[layer]
        members = dict(old.members)
        if body:
            members.pop("optimizer", None)
            listed = {key: self._group(inner, inner.body) for inner, key in _keys(body)}
            members[self._list] = Group({}, {k: g for k, g in listed.items() if g.members})
        elif not layer.inner:
            members = _with_weights(old, layer.weights)
        elif layer.entry["class_name"] != "TimeDistributed":  # an Activation has replaced it
            members.pop("layer", None)
        elif "layer" in members:
            members["layer"] = Group({}, _with_weights(old.group("layer"), layer.weights))
        if isinstance(own := members.get("vars"), Group) and "name" in own.attributes:
            members["vars"] = Group(own.attributes | {"name": layer.name}, own.members)
        return Group(old.attributes, members)

    def _paths(self, model: Model, prefix: str) -> Iterator[tuple[Layer, str]]:
        for layer, key in _keys(model):
            yield layer, (path := f"{prefix}{self._list}/{key}")
            yield from self._paths(layer.body, f"{path}/") if layer.body else ()


def _with_weights(group: Group, weights: list[Weight] | None) -> dict[str, Group | Weight]:
    """Return the members of a layer's group, with these `weights` if they are known."""
    members = dict(group.members)
    if weights is not None and "vars" in members:
        numbered = {str(index): weight for index, weight in enumerate(weights)}
        members["vars"] = Group(group.group("vars").attributes, {**numbered})
    return members


def _keys(model: Model) -> Iterator[tuple[Layer, str]]:
    counts: Counter[str] = Counter()
    for layer in model.layers:
        if not layer.is_operation:
            word_starts = r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])"
            stem = re.sub(word_starts, "_", layer.entry["class_name"]).lower()
            yield layer, f"{stem}_{counts[stem]}" if counts[stem] else stem
            counts[stem] += 1


class _Slot(NamedTuple):
    """One entry in an .h5 file's list of weights, with the layer that it belongs to if known."""

    name: str
    dataset: Weight
    owner: Layer | None = None
    last: bool = False  # among its owner's entries, so a new bias goes after it


class ByName(Storage):
    """An .h5 file lists the weights of each of the model's own layers.

    A nested model has one list for all its layers. Its order depends on theirs and on which of them
    are trainable, so the list is only ever edited, and never sorted anew.
    """

    def __init__(self, model: Model, root: Group) -> None:
        self._model, self._root = model, root
        self._listed = root.group("model_weights")
        self._slots: dict[Layer, list[_Slot]] = {}
        self._unsure: set[Layer] = set()  # which may have weights that were not told apart

        names = _names(self._listed, "layer_names")
        known = set(names)
        layers = [layer for layer in model.layers if layer.name in known]
        if [layer.name for layer in layers] != names:
            raise misfit("they are for other layers, or in another order")
        for layer in model.layers:
            layer.weights = []
        for layer in layers:
            slots = self._read(layer.name)
            owners = self._owners(layer, slots) if layer.body else [layer] * len(slots)
            last = {owner: index for index, owner in enumerate(owners)}
            self._slots[layer] = [
                slot._replace(owner=owner, last=last[owner] == index)
                for index, (slot, owner) in enumerate(zip(slots, owners, strict=True))
            ]
            for slot in self._slots[layer]:
                if slot.owner:
                    slot.owner.weights = slot.owner.weights or []
                    slot.owner.weights.append(slot.dataset)

    def follows(self, model: Model, order: list[Layer]) -> bool:
        matter = {layer for layer in order if layer.weights or layer.body or layer in self._unsure}
        old, new = ([x for x in layers if x in matter] for layers in (model.layers, order))
        return model is self._model or old == new

    def tree(self) -> Group:
        layers = [layer for layer in self._model.layers if layer in self._slots]
        lists = {layer.name: dict(_filled(self._slots[layer])) for layer in layers}
        listed = _with_names(self._listed.attributes, "layer_names", list(lists))
        if (own := "top_level_model_weights") in self._listed.members:
            lists[own] = {slot.name: slot.dataset for slot in self._read(own)}
        for name, weights in lists.items():
            group = _with_names(self._listed.group(name).attributes, "weight_names", list(weights))
            listed.members[name] = Group(group.attributes, {**weights})
        members = {**self._root.members, "model_weights": listed}
        members.pop("optimizer_weights", None)
        return Group(dict(self._root.attributes), members)

    def _read(self, name: str) -> list[_Slot]:
        group, slots = self._listed.group(name), []
        for weight in _names(group, "weight_names"):
            if (dataset := group.weight(weight)) is None:
                raise misfit(f"{weight!r} of {name!r} is missing")
            slots.append(_Slot(weight, dataset))
        if len({slot.name for slot in slots}) < len(slots):
            raise misfit(f"{name!r} lists a weight twice")
        return slots

    def _owners(self, nested: Layer, slots: list[_Slot]) -> list[Layer | None]:
        """Find the layer of each weight. Its name ends in the layer's path, or in part of it."""
        inner = [layer for layer in nested.body or () if not layer.body]
        scopes = [slot.name.rpartition("/")[0] for slot in slots]
        by_ending = defaultdict(set)
        for scope in set(scopes):
            for ending in _endings(scope, scope.rpartition("/")[2]):
                by_ending[ending].add(scope)
        claims = defaultdict(list)
        for layer in inner:
            found = (by_ending[e] for e in _endings(layer.path, layer.name) if e in by_ending)
            if len(candidates := next(found, set())) == 1:
                claims[min(candidates)].append(layer)
        owners = [claims[scope][0] if len(claims[scope]) == 1 else None for scope in scopes]

        # Old TensorFlow numbers a scope that is taken, so "conv_1" may be that of the layer "conv".
        # That leaves a layer with none, and then no name is to be trusted.
        owning = set(owners)
        if any(layer.family in WEIGHTED and layer not in owning for layer in inner):
            owners = [None] * len(slots)
        if None in owners:
            self._unsure.update(inner)
        return owners


def _endings(path: str, shortest: str) -> Iterator[str]:
    while len(path) >= max(len(shortest), 1):
        yield path
        path = path.partition("/")[2]


def _filled(slots: list[_Slot]) -> Iterator[tuple[str, Weight]]:
    """Put the owners' weights in their slots. A layer may have gained a bias, or lost them all."""
    used: Counter[Layer] = Counter()
    for name, dataset, owner, last in slots:
        if owner is None:
            yield name, dataset
        elif owner.weights:
            scope, _, leaf = name.rpartition("/")
            if scope.endswith(owner.saved_name):  # which tells its owner in a nested model
                name = f"{scope.removesuffix(owner.saved_name)}{owner.name}/{leaf}"
            yield name, owner.weights[used[owner]]
            used[owner] += 1
            if last and used[owner] < len(owner.weights):
                yield re.sub(r"[^/:]*(?=(:\d+)?$)", "bias", name, count=1), owner.weights[-1]


def _names(group: Group, key: str) -> list[str]:
    if key in group.attributes:
        return [text(name) for name in group.attributes[key]]
    names: list[str] = []
    for piece in count():
        if f"{key}{piece}" not in group.attributes:
            break
        names += _names(group, f"{key}{piece}")
    return names


def _with_names(attributes: dict[str, Any], key: str, names: list[str]) -> Group:
    others = {name: value for name, value in attributes.items() if not name.startswith(key)}
    array = np.array([name.encode() for name in names], np.bytes_)
    step = _ATTRIBUTE_BYTES // array.itemsize
    if len(array) <= step:
        return Group(others | {key: array})
    starts = enumerate(range(0, len(array), step))
    return Group(others | {f"{key}{piece}": array[i : i + step] for piece, i in starts})
