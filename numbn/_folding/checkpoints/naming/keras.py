"""Keras 3 numbers a layer's arrays, so only their shapes and its class tell what they are."""

import re
from collections.abc import Iterator, Mapping

from ...algebra import FoldError
from .modules import Arrays, LayerKeys, NormKeys, by_module, keys_under

_NORM_NAME = re.compile(r"batch_?norm|(?<![a-z])bn")
_KINDS = {
    r"(separable_)?conv\dd": "conv",
    r"conv\dd_transpose": "deconv",
    r"depthwise_conv\dd": "depthwise",
    r"dense": "affine",
}


def find_modules(arrays: Arrays, labels: Mapping[str, str]) -> Iterator[LayerKeys | NormKeys]:
    modules = by_module(arrays)
    inside = keys_under(modules)
    for group, members in modules.items():
        path, _, last = group.rpartition("/")
        keys = [members.get(str(index), "") for index in range(len(members))]
        if last == "vars" and "0" not in members and all(map(str.isdecimal, members)):
            raise FoldError(
                f"the first arrays of {path!r} are missing. If this is a shard, merge the shards"
            )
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
                label=labels.get(path),
                unknown=tuple(keys[weight + 2 :]),
                weight=keys[weight],
                bias=f"{group}/{weight + 1}",
                kind=next(kinds, None),
                separable=separable,
                inner=tuple(key for key in inside(path) if key not in keys),
            )
        elif _is_norm(leaf, shapes):
            keys, unknown = keys[:4], keys[4:]
            yield NormKeys(
                name=path,
                aliases=aliases,
                label=labels.get(path),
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
