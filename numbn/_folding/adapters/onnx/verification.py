"""Comparing a folded model with its original on onnxruntime, as `--verify` does."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import numpy as np
import onnx

from ...algebra import Array, FoldError
from ...rules import Identity, Reading, Scaling, input_statistics, merge_neighbours
from . import files, protos
from .constants import constants_of, no_constants
from .model import Model
from .quantized import DEQUANTIZE
from .read import classify
from .runtime import Session, required_inputs
from .scope import Scope

_Statistics: TypeAlias = dict[str, tuple[Array, Array]]  # a mean and a deviation for some inputs

# How far two models may differ, relative to an output's largest magnitude, by their coarsest type.
_TOLERANCES: dict[int, float] = {
    onnx.TensorProto.DOUBLE: 1e-9,
    onnx.TensorProto.FLOAT: 1e-4,
    onnx.TensorProto.FLOAT16: 2e-2,
    onnx.TensorProto.BFLOAT16: 1e-1,
}
_BATCH, _EXTENT = 2, 64  # the length of a dynamic first axis, and of any other


class Verifier:
    """Holds the inputs and the tolerance that suit a model, but not its weights."""

    def __init__(self, model: Model) -> None:
        proto = model.proto
        scope = Scope(model, proto.graph)
        constants = constants_of(scope, no_constants())
        classify(scope, constants)

        self._outputs = [info.name for info in proto.graph.output]
        self._trials = [_random_inputs(proto, {})]
        if statistics := _seen_by_first_norms(scope):
            self._trials.append(_random_inputs(proto, statistics))

        arrays = (tensor for tensor in protos.tensors(proto) if math.prod(tensor.dims) > 1)
        types = {protos.parts(tensor)[0].data_type for tensor in arrays}
        types.update(info.type.tensor_type.elem_type for info in proto.graph.output)
        self._tolerance = max(_TOLERANCES.get(element_type, 0) for element_type in types)
        self._rounded = {y for y, x in _requantized(proto).items() if x not in constants}
        scope.graph.forget_weights()

    def largest_difference(self, original: Path, folded: Path) -> float:
        """Run both files, and refuse if they differ by more than the tolerance."""
        before = self._run(original, "the original model")
        after = self._run(folded, "the folded model")
        largest = 0.0
        for name, expected, actual in zip(self._outputs, before, after, strict=True):
            if all(y.dtype != object and y.size and not np.isfinite(y).any() for y in expected):
                raise FoldError(
                    f"cannot verify: on random inputs the original's {name!r} is not finite"
                )
            for difference, magnitude in map(_compare, expected, actual):
                if not difference <= (allowed := self._tolerance * magnitude):
                    raise FoldError(
                        f"the folded model disagrees with the original: the largest difference is "
                        f"{difference:.3g} in {name!r}, where {allowed:.3g} is allowed"
                    )
                largest = max(largest, difference)
        return largest

    def _run(self, path: Path, description: str) -> list[list[Array]]:
        """Return, for each output, its numbers in each trial."""
        with TemporaryDirectory(prefix="numbn-") as folder:
            if self._rounded:
                model = _without_rounding(files.load(path)[0], self._rounded)
                files.save(model, path := Path(folder, path.name))
            session = Session(path, description)
            results = [session.run(inputs) for inputs in self._trials]
        return [list(map(_numbers, trials)) for trials in zip(*results, strict=True)]


def _without_rounding(model: Model, names: set[str]) -> Model:
    """Let these activations bypass their quantizers, which no fold touches.

    A quantizer can turn a change in the last digit into a whole step. That spreads through the
    later layers, so a tolerance that allowed for it would hide real faults.
    """
    sources = _requantized(model.proto)
    for node in model.proto.graph.node:
        if y := next((name for name in node.output if name in names), None):
            node.CopyFrom(onnx.helper.make_node("Identity", [sources[y]], [y]))
    return model


def _requantized(model: onnx.ModelProto) -> dict[str, str]:
    """Map each DequantizeLinear's output to the input of the QuantizeLinear that feeds it."""
    quantized: dict[str, str] = {}
    sources = {}
    for node in (node for node in model.graph.node if node.input and node.output):
        x, y, op = node.input[0], node.output[0], protos.op_of(node)
        if op == "QuantizeLinear":
            quantized[y] = x
        elif x in quantized and op == "Clip":  # as PyTorch exports a range of 7 bits
            quantized[y] = quantized[x]
        elif x in quantized and op == DEQUANTIZE:
            sources[y] = quantized[x]
    return sources


def _seen_by_first_norms(scope: Scope) -> _Statistics:
    graph = scope.graph
    for node in graph:
        if node.op == "Cast":  # no fold passes one, but the statistics are the same on both sides
            graph.classify(node, lambda cast: Reading(Identity(), cast.reads))
    with np.errstate(all="ignore"):
        merge_neighbours(graph)
    return {
        name: (mean, deviation)
        for node in graph
        if isinstance(node.role, Scaling)
        for name, mean, deviation in input_statistics(node, node.role)
    }


def _random_inputs(model: onnx.ModelProto, statistics: _Statistics) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    named: dict[str, int] = {}
    inputs = {}
    for info in required_inputs(model):
        tensor = info.type.tensor_type
        if not tensor.HasField("shape"):
            raise FoldError(
                f"cannot make up the input {info.name!r}: it is no tensor of known rank"
            )
        mean, deviation = statistics.get(info.name, (np.zeros(()), np.ones(())))
        channels = (1,) * (len(tensor.shape.dim) - mean.ndim) + mean.shape
        shape = []
        for axis, dim in enumerate(tensor.shape.dim):
            guess = channels[axis] if channels[axis] > 1 else _EXTENT if axis else _BATCH
            guess = named.setdefault(dim.dim_param, guess) if dim.dim_param else guess
            shape.append(dim.dim_value if dim.dim_value > 0 else guess)
        dtype = protos.dtype_of(tensor.elem_type)
        values: Array = mean + deviation * rng.standard_normal(shape)
        if dtype.kind in "iu" and info.name in statistics:
            values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        elif tensor.elem_type not in _TOLERANCES:
            values = rng.integers(2, size=shape)
        inputs[info.name] = np.asarray(values).astype(dtype)
    return inputs


def _numbers(output: Any) -> Array:
    """Flatten a tensor, or a sequence or map of them. Text only counts as equal or not."""
    if isinstance(output, dict):
        return _numbers(list(output.values()))
    if isinstance(output, list):
        return np.concatenate([np.zeros(0), *map(_numbers, output)])
    array = np.ravel(output)
    return (
        array.astype(np.float64) if np.can_cast(array.dtype, np.float64) else array.astype(object)
    )


def _compare(expected: Array, actual: Array) -> tuple[float, float]:
    """Return the largest difference, and the largest magnitude to hold it against."""
    if expected.dtype == object or expected.shape != actual.shape:
        return 0 if np.array_equal(expected, actual) else math.inf, 0
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return math.inf, 0
    expected, actual = expected[finite], actual[finite]
    return float(np.abs(expected - actual).max(initial=0)), float(np.abs(expected).max(initial=0))
