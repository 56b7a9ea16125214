"""What became of each norm of a graph."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Folded:
    """The node `norm` went `into` these nodes. If `partial`, its shift or a cap stayed behind."""

    __module__ = "numbn.graph"

    norm: str
    into: tuple[str, ...]
    partial: bool = False

    def __str__(self) -> str:
        what = "the scale of " if self.partial else ""
        return f"folded {what}{self.norm!r} into {', '.join(map(repr, self.into))}"


@dataclass(frozen=True)
class Kept:
    """The node `norm` is still in the graph, for this `reason`."""

    __module__ = "numbn.graph"

    norm: str
    reason: str

    def __str__(self) -> str:
        return f"kept {self.norm!r}: {self.reason}"


@dataclass(frozen=True)
class Report:
    """Every norm of a graph, as `folded` or `kept`. Printing it gives a line for each.

    A folded entry has the `norm`, the nodes that it went `into`, and whether that was `partial`. A
    kept one has the `norm` and a `reason`. A multiplication by a constant vector counts as a norm,
    since that is all that freezing leaves of one.
    """

    __module__ = "numbn.graph"

    folded: tuple[Folded, ...]
    kept: tuple[Kept, ...]

    def __str__(self) -> str:
        total = f"{len(self.folded)} folded, {len(self.kept)} kept"
        return "\n".join(map(str, [*self.folded, *self.kept, total]))
