"""The public functions: find the format's adapter, and run the neutral code over it."""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from ..rules import Report, apply_rules, write_folded, write_training
from .registry import FORMATS

Model = TypeVar("Model")


def fold(
    model: Model,
    *,
    outputs: Iterable[str] | None = None,
    partial: bool = False,
    freeze_initializers: bool = False,
) -> tuple[Model, Report]:
    """Return a copy of `model` with every norm folded that can be folded exactly, and a report.

    `model` is an `onnx.ModelProto` or a TensorFlow `GraphDef`. Its outputs keep their names and
    values; in a GraphDef these are the nodes that nothing reads. `outputs` names further values
    that must do so, such as those that you fetch or feed. Any other value that a fold changes goes,
    or gets the suffix `_folded`, so a name that is still there means what it meant before.
    With `partial`, a scale also moves alone into the next layer, through padding, ReLU and ReLU6,
    and leaves its shift behind.

    An ONNX initializer that is also listed as an input is only a default, so it is not folded.
    `freeze_initializers` takes all of these off the inputs, which makes them constants.

    A norm that cannot be folded stays, and the report gives the reason. A corrupt or cyclic graph
    raises `numbn.fold.FoldError`.
    """
    names = [outputs] if isinstance(outputs, str) else list(outputs or ())
    return fold_with(_adapter(model), model, names, partial, freeze_initializers)


def fold_with(
    adapter: ModuleType, model: Model, outputs: list[str], partial: bool, freeze_initializers: bool
) -> tuple[Model, Report]:
    """Fold with the adapter's own `fold` if it has one, or else with its `read` and `Writer`."""
    if freeze_initializers:
        if not hasattr(adapter, "fold_frozen"):
            raise TypeError("freeze_initializers is for ONNX models")
        return adapter.fold_frozen(model, outputs, partial)
    if hasattr(adapter, "fold"):
        return adapter.fold(model, outputs, partial)
    graph = adapter.read(model, outputs)
    report = apply_rules(graph, partial=partial)
    return write_folded(graph, model, adapter.Writer), report


def to_training(model: Model, *, eps: float | None = None) -> tuple[Model, dict[str, list[str]]]:
    """Return a copy of `model` in which every inference norm uses its minibatch's statistics.

    Also returns a mapping from the name of each stored mean and variance to the new graph outputs
    that estimate it: one for each norm that reads it. Variances are biased, and hold no eps.
    `eps`, if given, replaces that of every norm.

    Each norm is written out in float64 arithmetic, so it is accurate at any mean and can be
    differentiated. The stored statistics stay in the graph, for you to update. In a GraphDef the
    mapping names nodes, and Keras's frozen form is found as long as its `Rsqrt` has not been
    evaluated away. Layer norms stay. A norm inside a subgraph or a function is an error.
    """
    adapter = _adapter(model)
    if hasattr(adapter, "to_training"):
        training, estimates = adapter.to_training(model, eps)
    else:
        graph, norms = adapter.stored_norms(model)
        training, estimates = write_training(graph, norms, model, adapter.Writer, eps)
    mapping: dict[str, list[str]] = {}
    for estimate in estimates:
        mapping.setdefault(estimate.norm.mean, []).append(estimate.mean)
        mapping.setdefault(estimate.norm.var, []).append(estimate.var)
    return training, mapping


def recalibrate(model: Model, batches: Iterable[Mapping[str, ArrayLike]]) -> Model:
    """Return a copy of the ONNX `model` whose norms store the statistics of `batches`.

    Each batch maps input names to arrays. A norm gets the mean and the biased variance that it
    would see if all the data were one batch, so neither the order of the samples nor the sizes of
    the batches matter. A model with a fixed batch size takes batches of any size too. Norms that
    read the same mean and variance share one estimate.

    The batches are read once, into a temporary file. The model then runs over them on onnxruntime
    once for each norm on its longest path, each time as far as that norm. For a ResNet-50 that
    costs about 25 whole passes, so prefer some hundreds of typical samples to a whole data set.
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
