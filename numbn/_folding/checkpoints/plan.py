"""The plan: a JSON document, edited by hand, that states which norm folds into which layer."""

import difflib
import json
import math
import os
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..algebra import FLATTEN_ORDERS, KINDS, FoldError, Padding, PerAxis, about
from .naming import FRAMEWORKS

PlanLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

VERSION = 1
MISSING = ("gamma", "beta")
ASK_FOR_MISSING = (
    "the norm has three arrays, and Keras does not store which one it lacks. If the model's code "
    "has scale=False, add --missing gamma; if center=False, --missing beta. In a plan, that is "
    '"missing": "gamma" or "missing": "beta"'
)
_NO_PAIRS = (
    'the plan has nothing under "pairs". For a PyTorch model, numbn.torch.plan(model, x) makes a '
    "plan from its code. The model's own file, .keras, .onnx or .pb, folds with no plan. Or check "
    'the guesses under "unsure" against the model\'s code, and move the right ones to "pairs"; '
    "`numbn plan --trust-names` puts the likely ones there"
)
_MAX_BYTES = 64 << 20
_MAX_STARS = 4  # matching a name takes time that grows with this power of its length


@dataclass(frozen=True)
class Pair:
    """One entry of a plan. `numbn.fold` explains the fields."""

    title: str  # how messages refer to it
    layer: str
    norm: str
    eps: float
    direction: str = "previous"
    kind: str | None = None
    groups: int = 1
    axes: str | None = None
    missing: str | None = None
    padding: Padding | None = None
    stride: PerAxis | None = None
    dilation: PerAxis = 1
    flatten: str | None = None
    activation: str | None = None


@dataclass(frozen=True)
class Plan:
    framework: str | None
    pairs: list[Pair]
    whole: bool  # the user says that a Keras file is no shard


def read_plan(plan: PlanLike) -> Plan:
    """Check a plan, given as a mapping or as the path of a JSON file."""
    if isinstance(plan, Mapping):
        return _parse(plan)
    with about(os.fspath(plan)):
        return _parse(_load(Path(plan)))


def checked_settings(**settings: Any) -> dict[str, Any]:
    """Check fields that are about to go into a plan, and return those that are not None."""
    return _checked(settings, _PLAN_FIELDS, required=("eps",))


def tidied(value: Any, depth: int = 2) -> Any:
    """Read a value as its writer meant it: " PyTorch" as "pytorch", and 2.0 as 2."""
    if isinstance(value, str):
        return value.strip().lower()
    if isinstance(value, np.integer) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return [tidied(item, depth - 1) for item in value] if depth and _is_list(value) else value


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return the end of a message that proposes the nearest choice, if any is near."""
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def is_eps(value: Any) -> bool:
    if not isinstance(value, Real) or isinstance(value, bool):
        return False
    try:
        return 0 <= float(value) < math.inf
    except OverflowError:
        return False


# A field's rule is a test of its value, and what to ask for if that fails.
_Rule: TypeAlias = tuple[Callable[[Any], bool], str]


def _is_int(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_per_axis(value: Any) -> bool:
    return all(_is_int(n) and n >= 0 for n in (value if _is_list(value) else [value]))


def _is_padding(value: Any) -> bool:
    return value in ("valid", "same") or all(
        map(_is_per_axis, value if _is_list(value) else [value])
    )


def _one_of(*choices: str) -> _Rule:
    return (lambda value: value in choices), "one of " + ", ".join(map(json.dumps, choices))


_TEXT: _Rule = (lambda value: isinstance(value, str)), "text in quotes"
_PER_AXIS: _Rule = _is_per_axis, "a whole number, or a list with one per kernel axis"
_FOR_THE_READER: _Rule = (lambda _: True), "anything"

_AS_WRITTEN = ("layer", "norm", "pairs")
_SHARED_FIELDS: dict[str, _Rule] = {
    "eps": (is_eps, "a number that is not negative, such as 1e-5"),
    "missing": _one_of(*MISSING),
}
_PLAN_FIELDS: dict[str, _Rule] = _SHARED_FIELDS | {
    "version": (lambda value: _is_int(value) and value == VERSION, str(VERSION)),
    "framework": _one_of(*FRAMEWORKS),
    "pairs": (_is_list, "a list"),
    "whole": (lambda value: isinstance(value, bool), "true or false"),
    "notes": _FOR_THE_READER,
    "unsure": _FOR_THE_READER,
    "unpaired": _FOR_THE_READER,
}
_PAIR_FIELDS: dict[str, _Rule] = _SHARED_FIELDS | {
    "layer": _TEXT,
    "norm": _TEXT,
    "direction": _one_of("previous", "next", "scale"),
    "kind": _one_of(*KINDS),
    "groups": (lambda value: _is_int(value) and value > 0, "a whole number from 1 up"),
    "axes": _TEXT,
    "padding": (_is_padding, 'a whole number, a list of them or of pairs, "valid" or "same"'),
    "stride": _PER_AXIS,
    "dilation": _PER_AXIS,
    "flatten": _one_of(*FLATTEN_ORDERS),
    "activation": _one_of("relu", "relu6"),
    "note": _FOR_THE_READER,
}


def _load(path: Path) -> Any:
    with path.open("rb") as stream:
        data = stream.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise FoldError(f"a plan may have at most {_MAX_BYTES >> 20} MiB")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except FoldError:
        raise
    except (ValueError, RecursionError) as error:
        raise FoldError(f"the plan is not valid JSON: {error}") from None


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(items)
    if len(fields) < len(items):
        ((name, _),) = Counter(name for name, _ in items).most_common(1)
        place = f"the pair of {fields['layer']!r}" if "layer" in fields else "the plan"
        raise FoldError(f"{place} has the field {name!r} twice")
    return fields


def _parse(document: Any) -> Plan:
    version = tidied(document.get("version")) if isinstance(document, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise FoldError(f"the plan has version {version}, which needs a newer numbn")
    with about("the plan"):
        fields = _checked(document, _PLAN_FIELDS, required=("version", "pairs"))
    if not fields["pairs"]:
        raise FoldError(_NO_PAIRS)
    shared = {name: fields[name] for name in _SHARED_FIELDS if name in fields}
    pairs = [_parse_pair(n, entry, shared) for n, entry in enumerate(fields["pairs"], start=1)]
    return Plan(fields.get("framework"), pairs, fields.get("whole", False))


def _parse_pair(number: int, entry: Any, shared: dict[str, Any]) -> Pair:
    title = f"pair {number}"
    if isinstance(entry, Mapping):
        title += f" ({entry.get('layer', '?')}:{entry.get('norm', '?')})"
    with about(title):
        fields = shared | _checked(entry, _PAIR_FIELDS, required=("layer", "norm"))
        fields.pop("note", None)
        if "eps" not in fields:
            raise FoldError("the field 'eps' is missing, and a weights file does not hold it")
        pair = Pair(title, eps=float(fields.pop("eps")), **fields)
        if not pair.layer.count("*") == pair.norm.count("*") <= _MAX_STARS:
            raise FoldError(f"'layer' and 'norm' need the same number of *, at most {_MAX_STARS}")
        if pair.activation and pair.direction != "scale":
            raise FoldError("nothing but the direction \"scale\" can pass an 'activation'")
        # These betray a forgotten direction, with which a square weight would fold the wrong way.
        for name in ("flatten", "padding", "stride", "dilation"):
            if name in fields and pair.direction == "previous":
                raise FoldError(f'{name!r} needs the direction "next" or "scale"')
        return pair


def _checked(entry: Any, rules: dict[str, _Rule], required: tuple[str, ...]) -> dict[str, Any]:
    """Return the fields of a JSON object, if they follow `rules`. A null counts as left out."""
    if not isinstance(entry, Mapping):
        raise FoldError(f"expected fields in braces, got {reprlib.repr(entry)}")
    fields = {}
    for written, value in entry.items():
        if (name := tidied(str(written))) not in rules:
            raise FoldError(f"unknown field {written!r}{did_you_mean(name, rules)}")
        if value is None:
            continue
        if name in fields:
            raise FoldError(f"the field {name!r} is there twice")
        fields[name] = value if name in _AS_WRITTEN else tidied(value)
        is_valid, wanted = rules[name]
        if not is_valid(fields[name]):
            raise FoldError(f"the field {name!r} must be {wanted}, got {reprlib.repr(value)}")
    for name in required:
        if name not in fields:
            raise FoldError(f"the field {name!r} is missing")
    return fields
