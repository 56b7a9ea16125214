"""The public functions: each finds the adapter of the model's format, and calls that."""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from ..rules import Report
from .registry import FORMATS, ONNX, Format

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
    if freeze_initializers and _format(model) is not FORMATS[ONNX]:
        raise TypeError("freeze_initializers is for ONNX models")
    return fold_with(_format(model).load(), model, names, partial, freeze_initializers)


def fold_with(
    adapter: ModuleType, model: Model, outputs: list[str], partial: bool, freeze_initializers: bool
) -> tuple[Model, Report]:
    """Call the adapter's `fold`. Only that of ONNX takes `freeze_initializers`."""
    options = {"freeze_initializers": True} if freeze_initializers else {}
    return adapter.fold(model, outputs, partial, **options)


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
    training, estimates = _format(model).load().to_training(model, eps)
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
    once for each norm on its longest path, each time as far as that norm. So the cost grows with
    the square of the depth: prefer some hundreds of typical samples to a whole data set.
    """
    if _format(model) is not FORMATS[ONNX]:
        raise TypeError("recalibrate takes an ONNX model: for a GraphDef, run to_training's graph")
    return FORMATS[ONNX].load().recalibrate(model, batches)


def _format(model: Any) -> Format:
    message = getattr(getattr(model, "DESCRIPTOR", None), "name", None)
    for format in FORMATS.values():
        if format.message == message:
            return format
    raise TypeError(f"model must be an onnx.ModelProto or a GraphDef, got {type(model).__name__}")
