"""The GraphDef adapter. It works on the message alone, and does not import TensorFlow."""

from ...rules import Estimate, Report, apply_rules, write_folded, write_training
from .norms import stored_norms
from .protos import GraphDef
from .read import read
from .write import Writer

__all__ = ["files", "fold", "to_training"]


def fold(model: GraphDef, outputs: list[str], partial: bool) -> tuple[GraphDef, Report]:
    graph = read(model, outputs)
    report = apply_rules(graph, partial=partial)
    return write_folded(graph, model, Writer), report


def to_training(model: GraphDef, eps: float | None) -> tuple[GraphDef, list[Estimate]]:
    graph, norms = stored_norms(model)
    return write_training(graph, norms, model, Writer, eps)
