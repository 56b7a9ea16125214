"""The adapter for whole models that Keras 2 or 3 saved. It needs h5py, and never runs a file.

`files` opens the container, `topology` reads the config, and `storage` finds each layer's weights.
`read` makes the neutral view of these, and `write` edits them to match it.
"""

from ...algebra import FoldError
from ...rules import Report, apply_rules
from .files import Saved
from .read import read
from .write import write

__all__ = ["files", "fold"]


def fold(saved: Saved, outputs: list[str], partial: bool) -> tuple[Saved, Report]:
    """Fold the model in place. That is safe, as it always comes fresh from `files.load`."""
    if partial:
        raise FoldError("a partial fold leaves a shift behind, and Keras has no layer for that")
    graph = read(saved.model, outputs)
    report = apply_rules(graph, partial=False, offer_partial=False)
    write(graph, saved.model, saved.storage, outputs)
    return saved, report
