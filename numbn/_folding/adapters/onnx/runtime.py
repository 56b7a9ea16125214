"""Running models on onnxruntime."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...._common import require
from ...algebra import Array, FoldError
from . import protos

# How far two models may differ, relative to an output's largest magnitude, by their coarsest type.
_TOLERANCES: dict[int, float] = {
    onnx.TensorProto.DOUBLE: 1e-9,
    onnx.TensorProto.FLOAT: 1e-4,
    onnx.TensorProto.FLOAT16: 2e-2,
    onnx.TensorProto.BFLOAT16: 1e-1,
}
_BATCH, _EXTENT = 2, 64  # what stands in for a dynamic first axis, and for any other


class Session:
    """A model on the CPU, with optimizations off: they would fold it in their own way."""

    def __init__(self, path: Path, description: str) -> None:
        runtime = require("onnxruntime", extra="onnx", purpose="running an ONNX model")
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # errors come as exceptions
        self._description = description
        with self._explained():
            self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(self, inputs: Mapping[str, Array], outputs: list[str] | None = None) -> list[Any]:
        with self._explained():
            return self._session.run(outputs, dict(inputs))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's exceptions share no other base
            message = " ".join(str(error).split())
            raise FoldError(f"onnxruntime cannot run {self._description}: {message!r}") from None


def required_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    stored = set(map(protos.entry_name, protos.initializers(model.graph)))
    return [info for info in model.graph.input if info.name not in stored]


def verify(model: onnx.ModelProto, original: Path, folded: Path) -> float:
    """Run both files of `model` on random inputs. Return the largest difference, or refuse."""
    inputs = _random_inputs(model)
    before = Session(original, "the original model").run(inputs)
    after = Session(folded, "the folded model").run(inputs)
    types = {protos.parts(t)[0].data_type for t in protos.tensors(model) if math.prod(t.dims) > 1}
    types.update(info.type.tensor_type.elem_type for info in model.graph.output)
    tolerance = max(_TOLERANCES.get(element_type, 0) for element_type in types)

    largest = 0.0
    for info, expected, actual in zip(model.graph.output, before, after, strict=True):
        difference, magnitude = _compare(_numbers(expected), _numbers(actual), info.name)
        if not difference <= tolerance * magnitude:
            raise FoldError(
                f"the folded model disagrees with the original: the largest difference is "
                f"{difference:.3g} in {info.name!r}, where {tolerance * magnitude:.3g} is allowed"
            )
        largest = max(largest, difference)
    return largest


def _random_inputs(model: onnx.ModelProto) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    named: dict[str, int] = {}
    inputs = {}
    for info in required_inputs(model):
        tensor = info.type.tensor_type
        if not tensor.HasField("shape"):
            raise FoldError(
                f"cannot make up the input {info.name!r}: it is no tensor of known rank"
            )
        shape = []
        for axis, dim in enumerate(tensor.shape.dim):
            guess = _EXTENT if axis else _BATCH
            guess = named.setdefault(dim.dim_param, guess) if dim.dim_param else guess
            shape.append(dim.dim_value if dim.dim_value > 0 else guess)
        is_float = tensor.elem_type in _TOLERANCES
        values = rng.standard_normal(shape) if is_float else rng.integers(2, size=shape)
        inputs[info.name] = np.asarray(values).astype(protos.dtype_of(tensor.elem_type))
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


def _compare(expected: Array, actual: Array, name: str) -> tuple[float, float]:
    """Return the largest difference, and the largest magnitude to hold it against."""
    if expected.dtype == object or expected.shape != actual.shape:
        return 0 if np.array_equal(expected, actual) else math.inf, 0
    finite = np.isfinite(expected)
    if expected.size and not finite.any():
        raise FoldError(f"cannot verify: on random inputs the original's {name!r} is not finite")
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return math.inf, 0
    expected, actual = expected[finite], actual[finite]
    return float(np.abs(expected - actual).max(initial=0)), float(np.abs(expected).max(initial=0))
