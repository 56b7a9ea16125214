"""The public functions: find the format's adapter, and run the neutral code over it."""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from ..rules import Report, apply_rules, write_folded, write_training
from .registry import FORMATS

Model = TypeVar("Model")


def fold(
    model: Model, *, outputs: Iterable[str] | None = None, partial: bool = False
) -> tuple[Model, Report]:
    """Return a copy of `model` with every norm folded that can be folded exactly, and a report.

    `model` is an `onnx.ModelProto` or a TensorFlow `GraphDef`. Its outputs keep their names and
    values; in a GraphDef these are the nodes that nothing reads. `outputs` names further values
    that must do so. With `partial`, a scale also moves alone into the next layer, through padding,
    ReLU and ReLU6, and leaves its shift behind.

    A norm that cannot be folded stays, and the report gives the reason. A corrupt or cyclic graph
    raises `numbn.fold.FoldError`.
    """
    adapter = _adapter(model)
    graph = adapter.read(model, [outputs] if isinstance(outputs, str) else list(outputs or ()))
    report = apply_rules(graph, partial=partial)
    return write_folded(graph, model, adapter.Writer), report


def to_training(model: Model, *, eps: float | None = None) -> tuple[Model, dict[str, list[str]]]:
    """Return a copy of `model` in which every inference norm uses its minibatch's statistics.

    Also returns a mapping from the name of each stored mean and variance to the new graph outputs
    that estimate it: one for each norm that reads it. Variances are biased, and hold no eps.
    `eps`, if given, replaces that of every norm.
    """
    adapter = _adapter(model)
    graph, norms = adapter.stored_norms(model)
    training, estimates = write_training(graph, norms, model, adapter.Writer, eps)
    mapping: dict[str, list[str]] = {}
    for estimate in estimates:
        mapping.setdefault(estimate.norm.mean, []).append(estimate.mean)
        mapping.setdefault(estimate.norm.var, []).append(estimate.var)
    return training, mapping


def recalibrate(model: Model, batches: Iterable[Mapping[str, ArrayLike]]) -> Model:
    """Return a copy of the ONNX `model` whose norms store the statistics of `batches`.

    Each batch maps input names to arrays. The training graph runs over them once, on onnxruntime.
    A norm gets the mean and the biased variance of all that it saw, whatever the batches' sizes.
    """
    adapter = _adapter(model)
    if not hasattr(adapter, "recalibrate"):
        raise TypeError("recalibrate takes an ONNX model: for a GraphDef, run to_training's graph")
    return adapter.recalibrate(model, batches)


def _adapter(model: Any) -> ModuleType:
    message = getattr(getattr(model, "DESCRIPTOR", None), "name", None)
    for format in FORMATS.values():
        if format.message == message:
            return format.load()
    raise TypeError(f"model must be an onnx.ModelProto or a GraphDef, got {type(model).__name__}")
