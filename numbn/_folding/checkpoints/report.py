"""The report of a fold of weights, and its form as JSON."""

import json
from dataclasses import asdict, dataclass

from ..algebra import FoldError

_VERSION = 1


@dataclass(frozen=True)
class FoldedPair:
    """A layer and the norm that was folded into it, by their full names in the input."""

    __module__ = "numbn.fold"

    layer: str
    norm: str
    kind: str
    axes: str
    groups: int
    direction: str
    eps: float
    bias_added: bool
    norm_removed: bool

    def __str__(self) -> str:
        what = "the scale of " if self.direction == "scale" else ""
        return f"folded {what}{self.norm!r} into {self.layer!r}"


@dataclass(frozen=True)
class Report:
    """What was folded, and the reason for each norm that was `kept`, by its name.

    Printing it gives a line for each norm. `--json` prints it with `"version": 1`.

    Attributes:
        framework: Whose names and layouts were used.
        keep_norms: Whether that was asked for.
        folded: Each pair's `layer` and `norm` by their full names, and its `kind`, `axes`,
            `groups`, `direction`, `eps`, `bias_added` and `norm_removed`.
        kept: A mapping from each other norm to the reason.
    """

    __module__ = "numbn.fold"

    framework: str
    keep_norms: bool
    folded: list[FoldedPair]
    kept: dict[str, str]

    def __str__(self) -> str:
        kept = (f"kept {norm!r}: {reason}" for norm, reason in self.kept.items())
        total = f"{len(self.folded)} folded, {len(self.kept)} kept"
        return "\n".join([*map(str, self.folded), *kept, total])


def to_json(report: Report) -> str:
    """Return what `numbn fold --json` prints, and a folded file carries as its record."""
    return json.dumps({"version": _VERSION} | asdict(report))


def from_json(text: str) -> Report:
    try:
        fields = json.loads(text)
        if (version := fields.pop("version")) == _VERSION:
            return Report(**fields | {"folded": [FoldedPair(**pair) for pair in fields["folded"]]})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FoldError("the record of its fold is damaged") from error
    raise FoldError(f"the record of its fold has version {version!r}, which needs a newer numbn")
