"""Keras 3 numbers a layer's arrays, so only their shapes and its class tell what they are."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from .modules import Arrays, Inventory, LayerKeys, NormKeys, by_module

_NORM_PATH = re.compile(r"(.*/batch_normalization)(?:_(\d{1,9}))?")
_NORM_NAME = re.compile(r"batch_?norm|(?<![a-z])bn")
_KINDS = {
    r"(separable_)?conv\dd": "conv",
    r"conv\dd_transpose": "deconv",
    r"depthwise_conv\dd": "depthwise",
    r"dense": "affine",
}


def find_modules(arrays: Arrays, labels: Mapping[str, str]) -> Iterator[LayerKeys | NormKeys]:
    for group, members in by_module(arrays).items():
        path, _, last = group.rpartition("/")
        keys = [members.get(str(index), "") for index in range(len(members))]
        if last != "vars" or not all(keys):
            continue
        leaf = path.rpartition("/")[2]
        aliases = (labels.get(path, leaf), leaf)
        shapes = [arrays[key].shape for key in keys]
        if len(shapes[0]) > 1:
            separable = leaf.startswith("separable_conv") and len(keys) > 1
            weight = 1 if separable else 0
            kinds = (kind for cls, kind in _KINDS.items() if re.fullmatch(rf"{cls}(_\d+)?", leaf))
            yield LayerKeys(
                name=path,
                aliases=aliases,
                unknown=tuple(keys[weight + 2 :]),
                weight=keys[weight],
                bias=f"{group}/{weight + 1}",
                kind=next(kinds, None),
                separable=separable,
            )
        elif _is_norm(leaf, shapes):
            keys, unknown = keys[:4], keys[4:]
            yield NormKeys(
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


def _is_norm(leaf: str, shapes: list[tuple[int, ...]]) -> bool:
    if len(shapes) < 2 or len(set(shapes)) > 1 or len(shapes[0]) != 1:
        return False
    # Two vectors might as well be the gamma and beta of a layer norm.
    return len(shapes) in (3, 4) or bool(_NORM_NAME.search(leaf))


def renumbering(inventory: Inventory, removed: set[str]) -> dict[str, str]:
    """Return the new paths of the norms that stay, in the order in which they can be moved.

    Keras finds a layer by its class and its count among its siblings, so no gap may remain.
    """
    siblings = defaultdict(list)
    if inventory.framework == "keras" and removed:
        for name in inventory.norms:
            if name not in removed and (match := _NORM_PATH.fullmatch(name)):
                siblings[match[1]].append((int(match[2] or 0), name))
    moves = {
        name: f"{stem}_{count}" if count else stem
        for stem, numbered in siblings.items()
        for count, (_, name) in enumerate(sorted(numbered))
    }
    return {old: new for old, new in moves.items() if old != new}
