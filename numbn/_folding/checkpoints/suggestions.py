"""Guessing pairs from names and shapes, which can never prove them."""

import os
import re
import reprlib
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from .formats import Variables, opened_unfolded
from .kinds import Clues
from .matching import Directory
from .naming import NAMING_RULES, Arrays, Inventory, NormKeys, split_last, take_inventory
from .plan import ASK_FOR_MISSING, VERSION, checked_settings

_IMAGE_CHANNELS = 3
_ABRIDGED = reprlib.Repr()  # for names in a note that many norms repeat
_ABRIDGED.maxstring = 120
_UNPROVEN = "names and widths fit, but cannot show what lies between the two"
_NOTES = [
    "These pairs are guesses from names and shapes. Check each against the model's code.",
    "A pair is right only if the layer's output goes straight into the norm, and nowhere else.",
    "The file does not show the data flow, each norm's eps, or whether a square conv is a deconv.",
    "Nor does it show an activation or weight standardization inside a layer, which bars a fold.",
    'Only "pairs" are folded. Move an entry there from "unsure" once you have checked it.',
]


def suggest(
    source: Mapping[Any, Any] | str | os.PathLike[str],
    *,
    eps: float,
    framework: str | None = None,
    missing: str | None = None,
    trust_names: bool = False,
) -> dict[str, Any]:
    """Return a plan for a weights file or a mapping of arrays, to be checked before it is used.

    Names cannot show what lies between a layer and a norm, such as an activation. So every guess is
    under "unsure", from where you move it to "pairs" once you have checked it, and the other norms
    are under "unpaired". With `trust_names`, the guesses that names and widths speak for go
    straight into "pairs".

    `missing` is "gamma" or "beta", whichever the Keras norms with three arrays lack. A mapping may
    be nested, as in `weights`. Of a file, only names and shapes are used. This is `numbn plan`.

    It pairs names like `conv2` and `bn2`, `conv_dw_3` and `conv_dw_3_bn`, `features.3` and
    `features.4`, and in timm's blocks `conv_dw` and `bn2`. Files often sort keys, so their order is
    ignored. Linen numbers modules as they are made, not as they are called.

    - "pairs", with `trust_names`, has the guesses where, in blocks so named, some norm fits its
      layer's outputs and not its inputs.
    - "unsure" gives each doubt in a "note". A pre-activation net of one width fits the names too.
      Keras and Flax number each class apart, so one conv without a norm puts the rest out of step.
      A square weight fits a conv and a deconv alike.
    - "unpaired" has all the norms of a naming rule, if one of its guesses fails on its widths.
    """
    settings = checked_settings(eps=eps, framework=framework, missing=missing)
    framework, missing = settings.get("framework"), settings.get("missing")
    with (
        nullcontext(Variables(source))
        if isinstance(source, Mapping)
        else opened_unfolded(Path(source))
    ) as weights:
        arrays = weights.outlines
        inventory = take_inventory(arrays, weights.labels, framework)
    guesses, reasons = _guess(inventory, arrays)

    layers, norms = Directory(inventory.layers, "layer"), Directory(inventory.norms, "norm")
    plan: dict[str, Any] = {
        "version": VERSION,
        "framework": inventory.framework,
        "notes": _NOTES[:],
        "pairs": [],
        "unsure": [],
        "unpaired": [],
    }
    for norm in sorted(inventory.norms.values(), key=lambda norm: _natural_order(norm.name)):
        if norm not in guesses:
            note = reasons.get(norm, "no layer is named like it")
            plan["unpaired"].append({"norm": norms.short_name(norm), "note": note})
            continue
        guess = guesses[norm]
        entry: dict[str, Any] = {
            "layer": layers.short_name(guess.clues.layer),
            "norm": norms.short_name(norm),
            "kind": guess.kind,
            "groups": guess.groups,
            "direction": "previous",
            "eps": float(eps),
        }
        if norm.gamma_or_beta:
            entry["missing"] = missing
            if not missing:
                reasons.setdefault(norm, ASK_FOR_MISSING)
        if norm in reasons or not trust_names:
            plan["unsure"].append(entry | {"note": reasons.get(norm, _UNPROVEN)})
        else:
            plan["pairs"].append(entry)
    return plan


class _Guess(NamedTuple):
    """A guess that `norm` follows the layer of `clues`."""

    norm: NormKeys
    clues: Clues
    doubt: str | None  # of the naming rule

    @property
    def kind(self) -> str:
        return "deconv" if self.clues.is_named_deconv() else self.clues.plain_kind()

    @property
    def groups(self) -> int:
        return self.clues.deconv_groups() if self.kind == "deconv" else 1

    @property
    def family(self) -> str:
        """The block's path without its numbers. Blocks of one family are taken to be alike."""
        return re.sub(r"\d+", "#", split_last(self.norm.aliases[0])[0])

    def shows_direction(self, usual_widths: set[int]) -> bool:
        """Say whether the widths rule out that the norm comes before the layer."""
        inputs, outputs = self.clues.widths(self.kind, self.groups)
        # A grouped conv of one width looks like a layer that widens from an unheard-of width.
        return inputs != outputs and (inputs in usual_widths or outputs % max(inputs, 1) != 0)


def _guess(
    inventory: Inventory, arrays: Arrays
) -> tuple[dict[NormKeys, _Guess], dict[NormKeys, str]]:
    """Return a guess for some norms, and for some the reason to doubt it or to make none."""
    guesses: dict[NormKeys, _Guess] = {}
    reasons: dict[NormKeys, str] = {}
    framework = inventory.framework
    usual_widths = {_IMAGE_CHANNELS} | {arrays[norm.mean].size for norm in inventory.norms.values()}
    for rule in NAMING_RULES:
        found = [
            _Guess(norm, Clues(framework, layer, arrays[layer.weight], arrays[norm.mean]), doubt)
            for layer, norm, doubt in rule(inventory)
            if norm not in guesses and norm not in reasons
        ]
        claims = Counter(guess.clues.layer for guess in [*found, *guesses.values()])
        found = [guess for guess in found if claims[guess.clues.layer] == 1]
        # One misfit shows that the names do not mean what the rule takes them to, in any pair.
        if misfit := next((g for g in found if not g.clues.feeds_norm(g.kind, g.groups)), None):
            norm_name, layer_name = map(_ABRIDGED.repr, (misfit.norm.name, misfit.clues.layer.name))
            reason = (
                f"names mislead here: {norm_name} does not fit the outputs of {layer_name}. "
                "Is it a pre-activation net, or a deconv?"
            )
            reasons |= {guess.norm: reason for guess in found}
            continue
        directed = {guess.family for guess in found if guess.shows_direction(usual_widths)}
        for guess in found:
            guesses[guess.norm] = guess
            if doubt := _doubt(guess, directed):
                reasons[guess.norm] = doubt
    return guesses, reasons


def _doubt(guess: _Guess, directed: set[str]) -> str | None:
    if guess.family not in directed:
        return "the widths would also fit a norm before its layer, as in a pre-activation net"
    if guess.kind != "deconv" and (sign := guess.clues.sign_of_deconv()):
        return f"check the kind: {sign}"
    if guess.kind == "deconv" and guess.clues.might_be_conv():
        return "check the kind: its name suggests a deconv, but its shape also fits a conv"
    if unknown := guess.clues.layer.unknown_besides(guess.norm.keys) + guess.norm.unknown:
        return f"the array {unknown[0]!r} plays an unknown part"
    return guess.doubt


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
