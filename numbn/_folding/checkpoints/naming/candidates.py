"""Rules that propose pairs, from the usual ways of naming a layer and its norm."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from .modules import Inventory, LayerKeys, ModuleKeys, NormKeys, split_last

_NORM_WORD = r"batch_?norm(?:alization)?|norm(?:alization)?|bn"
_LAYER_WORDS = (  # if several layers fit one norm, the earlier word wins
    r"(?:de|up|depthwise_|separable_)?conv(?:olution)?(?:\dd)?(?:_?transpose)?|dw",
    r"fc|linear|dense|affine",
)
_COUNTED_NORM = re.compile(r"batch_normalization(_\d+)?|BatchNorm_\d+")  # Keras's and Flax's
_TIMM_BLOCKS = (  # the layers before a block's bn1, bn2, ...
    ("conv_pw", "conv_dw", "conv_pwl"),
    ("conv_dw", "conv_pw"),
    ("conv_exp", "conv_pwl"),
    ("conv_stem", "conv_head"),
    ("conv_stem",),
    ("conv",),
)


class Candidate(NamedTuple):
    layer: LayerKeys
    norm: NormKeys
    doubt: str | None = None


def _same_name(name_of: Callable[[ModuleKeys], str], inventory: Inventory) -> Iterator[Candidate]:
    """Pair conv2 with bn2: names that differ only in the word for what they are."""
    layers = defaultdict(list)
    for word in _LAYER_WORDS:
        for layer in inventory.layers.values():
            for context in _contexts(word, name_of(layer)):
                layers[word, context].append(layer)

    def series(module: ModuleKeys) -> str:
        return re.sub(r"_\d+$", "", name_of(module))

    lengths = Counter(map(series, [*inventory.layers.values(), *inventory.norms.values()]))
    for norm in inventory.norms.values():
        keys = [
            (w, context) for context in _contexts(_NORM_WORD, name_of(norm)) for w in _LAYER_WORDS
        ]
        candidates = next((layers[key] for key in keys if key in layers), [])
        if len(candidates) != 1:
            continue
        # Where a framework numbers each class apart, one layer without a norm shifts the rest.
        counted = _COUNTED_NORM.fullmatch(split_last(name_of(norm))[1])
        uneven = counted and lengths[series(candidates[0])] != lengths[series(norm)]
        doubt = "the numbers may be out of step, as there are not as many such layers as norms"
        yield Candidate(candidates[0], norm, doubt if uneven else None)


def _contexts(word: str, name: str) -> list[tuple[str, str]]:
    """Return what stands before and after the first and the last `word` in a name's last part."""
    parent, last = split_last(name)
    matches = list(re.finditer(rf"(?<![a-z])(?:{word})", last, re.IGNORECASE))
    return [(parent + last[: m.start()], last[m.end() :]) for m in matches[:1] + matches[1:][-1:]]


def _with_suffix(inventory: Inventory) -> Iterator[Candidate]:
    """Pair conv_dw_3 with conv_dw_3_bn, and conv1 with conv1.norm."""
    layers = {layer.aliases[0]: layer for layer in inventory.layers.values()}
    if len(layers) == len(inventory.layers):
        for norm in inventory.norms.values():
            match = re.fullmatch(rf"(.*)[_./](?:{_NORM_WORD})", norm.aliases[0], re.IGNORECASE)
            if match and match[1] in layers:
                yield Candidate(layers[match[1]], norm)


def _next_in_sequence(inventory: Inventory) -> Iterator[Candidate]:
    """Pair features.3 with features.4: neighbours in a numbered sequence."""
    for norm in inventory.norms.values():
        parent, last = split_last(norm.name)
        if (
            re.fullmatch(r"\d{1,9}", last)
            and (name := f"{parent}{int(last) - 1}") in inventory.layers
        ):
            yield Candidate(inventory.layers[name], norm)


def _in_timm_block(inventory: Inventory) -> Iterator[Candidate]:
    """Pair conv_dw with bn2, by its place in a block of timm's MobileNets and EfficientNets."""
    blocks: dict[str, dict[str, NormKeys]] = defaultdict(dict)
    for norm in inventory.norms.values():
        parent, last = split_last(norm.name)
        if re.fullmatch(r"bn\d", last):
            blocks[parent][last] = norm
    for parent, norms in blocks.items():
        for names in _TIMM_BLOCKS:
            paths = {f"bn{n}": parent + name for n, name in enumerate(names, start=1)}
            if paths.keys() == norms.keys() and set(paths.values()) <= inventory.layers.keys():
                yield from (Candidate(inventory.layers[paths[bn]], norms[bn]) for bn in norms)
                break


# A rule is offered the norms that those before it left.
NAMING_RULES: tuple[Callable[[Inventory], Iterator[Candidate]], ...] = (
    partial(_same_name, lambda module: module.aliases[0]),
    _with_suffix,
    partial(_same_name, lambda module: module.name),
    _next_in_sequence,
    _in_timm_block,
)
