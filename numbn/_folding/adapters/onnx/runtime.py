"""Running models on onnxruntime."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from ...._common import require
from ...algebra import Array, FoldError
from . import protos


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
