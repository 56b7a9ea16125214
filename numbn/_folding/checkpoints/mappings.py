"""Folding a set of named arrays by a plan."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..algebra import (
    Array,
    FoldError,
    Layout,
    ScaleShift,
    about,
    as_floats,
    into_next,
    into_previous,
    rounded,
    scale_into_next,
)
from .formats import Edit, Entry, Source, Variables
from .kinds import Clues, stated_layout
from .matching import Match, match_pairs
from .naming import LayerKeys, NormKeys, maybe_saved_last, renumbering, split_last, take_inventory
from .plan import ASK_FOR_MISSING, Pair, Plan, PlanLike, read_plan
from .report import FoldedPair, Report


def weights(
    mapping: Mapping[Any, Any], plan: PlanLike, *, keep_norms: bool = False
) -> tuple[Any, Report]:
    """Fold the pairs that `plan` states, and return the new weights and a report.

    `plan` is the path of a plan file, or its contents. The folded norms' arrays go and each of
    their layers gets a bias, unless `keep_norms` is set: then the keys stay exactly as they are,
    and the norms no longer scale.

    `mapping` is not changed. A flat one, like a PyTorch state dict, comes back as a dict of NumPy
    arrays. One that is nested or has tuple keys, like Flax's variables, comes back in its own form,
    with Flax's classes and boxes: new arrays are NumPy's, the other leaves are the same objects,
    and a mapping that the fold leaves empty goes. A plan names its layers by their keys, joined by
    slashes.

    A kept norm gets γ = 1, mean = 0, var = 1 − eps and β = 0. If its layer has no bias, the shift
    stays in β, or in the mean if there is no β. Flax's variables may be frozen, partitioned or an
    nnx `State`. Flax numbers unnamed modules, so if some norms stay, give them their old names.

    >>> state = {"fc.weight": [[3.0]], "bn.running_mean": [1.0], "bn.running_var": [4.0]}
    >>> plan = {"version": 1, "pairs": [{"layer": "fc", "norm": "bn", "eps": 0}]}
    >>> weights(state, plan)[0]
    {'fc.weight': array([[1.5]]), 'fc.bias': array([-0.5])}
    """
    variables = Variables(mapping)
    edit, report = fold_by_plan(variables, read_plan(plan), keep_norms, lambda _: None)
    return variables.edited(edit), report


def fold_by_plan(
    source: Source,
    plan: Plan,
    keep_norms: bool,
    progress: Callable[[str], None],
) -> tuple[Edit, Report]:
    """Return the edit that folds all the pairs of `plan`, or refuse if one cannot be folded."""
    inventory = take_inventory(source.outlines, source.labels, plan.framework)
    matches = match_pairs(plan.pairs, inventory)
    builder = _EditBuilder(source, inventory.framework, keep_norms)
    paired = {key for match in matches for key in match.norm.keys}
    may_be_cut = set() if plan.whole else maybe_saved_last(source.labels)
    _check_no_average_shares_statistics(matches, source.outlines)
    folded = []
    for number, match in enumerate(matches, start=1):
        progress(f"folding pair {number} of {len(matches)}")
        with about(match.title):
            if unknown := match.layer.unknown_besides(paired) + match.norm.unknown:
                raise FoldError(
                    f"the array {unknown[0]!r} plays an unknown part, so no fold is safe"
                )
            _check_nothing_is_cut_off(match, source, may_be_cut)
            folded.append(builder.fold(match))
    if inventory.framework == "keras":
        removed = {pair.norm for pair in folded if pair.norm_removed}
        builder.edit.moved = renumbering(source.outlines, source.labels, removed)

    done = {pair.norm for pair in folded}
    kept = {name: "no pair names it" for name in inventory.norms if name not in done}
    return builder.edit, Report(inventory.framework, keep_norms, folded, kept)


def _check_no_average_shares_statistics(matches: list[Match], keys: Iterable[str]) -> None:
    """A moving average of the parameters alone is run with the statistics that a fold changes."""
    averaged = [key for key in keys if re.search(r"(?<![a-z])ema(?![a-z])", key)]
    leaves = {split_last(key)[1] for key in averaged}
    endings = {  # each key without its first few parts, which say where the copy is kept
        re.split("[./]", key, maxsplit=parts)[-1]: key for key in averaged for parts in range(1, 6)
    }
    for _, layer, norm in matches:
        module, key = (norm, norm.gamma) if norm.gamma else (layer, layer.weight)
        in_model = key.rpartition("params/")[2], f"{module.aliases[0]}.{split_last(key)[1]}"
        copy = next(filter(None, map(endings.get, in_model)), key)
        if copy != key and split_last(norm.mean)[1] not in leaves:
            raise FoldError(
                f"{copy!r} is an average of {key!r} with no statistics of its own, so the fold "
                "would make it wrong. Save the parameters that you run, with the statistics, alone"
            )


def _check_nothing_is_cut_off(match: Match, source: Source, may_be_cut: set[str]) -> None:
    """Only its name tells a Keras shard from a whole file, and its last layer may lack arrays."""
    layer, norm = match.layer, match.norm
    in_one_list = (place := split_last(layer.name)[0]) == split_last(norm.name)[0] and (
        place[:-1] not in source.labels
    )
    precedes_norm = in_one_list and match.pair.direction == "previous"
    if layer.name in may_be_cut and layer.bias not in source.outlines and not precedes_norm:
        problem = f"{layer.name!r} has no bias"
    elif norm.name in may_be_cut and len(norm.keys) == 2:
        problem = f"{norm.name!r} has only two arrays"
    else:
        return
    raise FoldError(
        f"{problem}, and may be where a renamed shard ends. If so, merge the shards. If the file "
        'holds the whole model, add --whole, or "whole": true at the top of the plan'
    )


class _EditBuilder:
    """Folds one pair after another, and collects the changes to the arrays in `edit`."""

    def __init__(self, source: Source, framework: str, keep_norms: bool) -> None:
        self.edit = Edit()
        self._source = source
        self._framework = framework
        self._keep_norms = keep_norms

    def fold(self, match: Match) -> FoldedPair:
        pair, layer, norm = (
            match.pair,
            match.layer,
            _with_gamma_or_beta(match.norm, match.pair.missing),
        )
        outlines, load = self._source.outlines, self._source.load
        weight = as_floats(load(layer.weight), "weight")
        bias = load(layer.bias) if layer.bias in outlines else None
        gamma, beta = (load(key) if key else None for key in (norm.gamma, norm.beta))
        mean, var = load(norm.mean), load(norm.var)
        layout = stated_layout(pair, Clues(self._framework, layer, weight, mean))
        scale_shift = ScaleShift.from_batch_norm(gamma, beta, mean, var, eps=pair.eps)

        # The shift goes into the bias, unless the plan or the lack of one keeps it in the norm.
        stays = pair.direction == "scale" or (self._keep_norms and bias is None)
        fold = partial(self._fold, pair, layout, scale_shift, stays, bias)
        new_weight, new_bias, shift = fold(weight)
        self._change(layer.weight, new_weight)
        if not self._source.fits_in_memory:  # so fold it again when its turn comes to be written
            self.edit.changed[layer.weight] = lambda: fold(load(layer.weight))[0]
        if new_bias is not None:
            self._set_bias(layer, new_bias)
        if stays or self._keep_norms:
            self._reduce_to_shift(norm, shift, pair.eps)
        else:
            self.edit.removed.update(norm.keys)

        return FoldedPair(
            layer=layer.name,
            norm=norm.name,
            kind=layout.kind,
            axes=layout.axes,
            groups=layout.groups,
            direction=pair.direction,
            eps=pair.eps,
            bias_added=layer.weight in self.edit.added,
            norm_removed=norm.mean in self.edit.removed,
        )

    def _fold(
        self,
        pair: Pair,
        layout: Layout,
        norm: ScaleShift,
        stays: bool,
        bias: Array | None,
        weight: Array,
    ) -> tuple[Array, Array | None, Array]:
        """Return the new weight, the new bias if there is one, and the shift left for the norm."""
        overwrite = self._source.loads_copies
        if pair.direction == "previous":
            weight, bias = into_previous(weight, bias, norm, layout, _overwrite=overwrite)
            return (weight, None, norm.shift) if stays else (weight, bias, np.zeros(()))
        if stays:
            if pair.direction == "next" and not norm.scale.all():
                raise FoldError(
                    "its scale is zero in some channels, so the layer needs a bias that the "
                    "unchanged model lacks. Leave the pair out, or use --no-keep-norms"
                )
            if pair.activation == "relu6":
                raise FoldError(
                    "the scale would change ReLU6's cap, which is not in a weights file"
                )
            weight, _, _ = scale_into_next(
                weight, norm, layout, activation=pair.activation, flatten=pair.flatten
            )
            return weight, None, norm.shift / norm.scale  # unrounded: the norm's type may be wider
        if layout.kind == "deconv" and pair.stride is None:
            raise FoldError("folding into the next deconv needs the field 'stride'")
        weight, bias = into_next(
            weight,
            bias,
            norm,
            layout,
            padding=pair.padding,
            stride=1 if pair.stride is None else pair.stride,
            dilation=pair.dilation,
            flatten=pair.flatten,
            _overwrite=overwrite,
        )
        return weight, bias, np.zeros(())

    def _set_bias(self, layer: LayerKeys, bias: Array) -> None:
        if layer.bias in self._source.outlines:
            self._change(layer.bias, bias)
        else:
            self.edit.added[layer.weight] = Entry(layer.bias, layer.weight, lambda: bias)

    def _reduce_to_shift(self, norm: NormKeys, shift: Array, eps: float) -> None:
        """Make `norm` compute x + shift. If it has no beta, its mean holds the shift."""
        if eps >= 1:
            raise FoldError("a norm that stays needs an eps below 1, as its variance is 1 - eps")
        mean = 0 if norm.beta else -shift
        values = {norm.gamma: 1, norm.beta: shift, norm.mean: mean, norm.var: 1 - eps}
        for key, value in values.items():
            if key:
                old = as_floats(self._source.load(key), f"array {key!r}")
                self._change(key, rounded(np.full(old.shape, value, float), old.dtype, "shift"))

    def _change(self, key: str, array: Array) -> None:
        if twin := self._source.ties.get(key):
            raise FoldError(f"{key!r} is tied to {twin!r}: changing one would change the other")
        self.edit.changed[key] = lambda: array


def _with_gamma_or_beta(norm: NormKeys, missing: str | None) -> NormKeys:
    """Tell gamma from beta in a Keras norm with three arrays, by which one is `missing`."""
    if not norm.gamma_or_beta:
        return norm
    if missing == "gamma":
        return replace(norm, beta=norm.gamma_or_beta)
    if missing == "beta":
        return replace(norm, gamma=norm.gamma_or_beta)
    raise FoldError(ASK_FOR_MISSING)
