"""Measuring the statistics of a model's norms again, on new data."""

import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper

import numbn  # its names load on first use, so folding does not import Numba

from ...algebra import Array, FoldError, rounded
from ...rules import StoredNorm
from . import files, protos
from .model import Model
from .runtime import Session, required_inputs
from .training import stored_norms, to_training
from .write import Writer

# By the names of a mean and a variance. Norms that read the same two are one layer, used again.
_Statistics: TypeAlias = dict[tuple[str, str], "numbn.Moments"]


def recalibrate(source: onnx.ModelProto | Model, batches: Iterable[Mapping[str, ArrayLike]]) -> Any:
    if isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of mappings: put a single one in a list")
    model = Model.of(source)
    if not all(map(model.has_data, protos.tensors(model.proto))):
        raise FoldError("the model's external data was not loaded")
    pooled: _Statistics = {}
    for norm, moments in _measure(model, batches):
        key = norm.mean, norm.var
        pooled[key] = pooled[key].merge(moments) if key in pooled else moments
    if not pooled:
        raise FoldError("there is no data to recalibrate on")
    return _with_statistics(model, pooled).like(source)


def _measure(
    model: Model, batches: Iterable[Mapping[str, ArrayLike]]
) -> Iterator[tuple[StoredNorm, "numbn.Moments"]]:
    """Run the training graph, and yield what each norm sees of each batch."""
    training, estimates = to_training(model, None)
    graph, norms = training.proto.graph, [estimate.norm for estimate in estimates]
    if not estimates:
        raise FoldError("the model has no inference norm to recalibrate")
    outputs = []
    for estimate in estimates:
        name = f"{estimate.mean}/size/{uuid.uuid4()}"
        graph.node.append(helper.make_node("Size", [estimate.norm.x], [name]))
        graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.INT64, []))
        outputs += [name, estimate.mean, estimate.var]

    with tempfile.TemporaryDirectory(prefix="numbn-") as folder:
        files.save(training, path := Path(folder, "training.onnx"))
        session = Session(path, "the model")
        for number, batch in enumerate(batches, 1):
            if (inputs := _inputs(model.proto, batch, number)) is None:
                continue
            results = iter(session.run(inputs, outputs))
            for norm, size, mean, var in zip(norms, results, results, results, strict=True):
                if not np.isfinite([mean, var]).all():
                    raise FoldError(
                        f"batch {number} gives {norm.node} statistics that are not finite"
                    )
                yield (
                    norm,
                    numbn.Moments(int(size) // mean.size, mean.astype(float), var.astype(float)),
                )


def _inputs(
    model: onnx.ModelProto, batch: Mapping[str, ArrayLike], number: int
) -> dict[str, Array] | None:
    """Return the batch in the types that the model takes, or None if it is empty."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"batch {number} must map input names to arrays, got {type(batch).__name__}"
        )
    types = {info.name: info.type.tensor_type.elem_type for info in model.graph.input}
    required = [info.name for info in required_inputs(model)]
    if not set(required) <= batch.keys() <= types.keys():
        raise FoldError(f"batch {number} has {list(batch)}, but the model's inputs are {required}")
    inputs = {}
    for name, values in batch.items():
        array, dtype = np.asarray(values), protos.dtype_of(types[name])
        # Integers for a float input are most likely raw pixels, which the model never sees.
        if array.dtype != dtype and array.dtype.kind != dtype.kind:
            raise FoldError(f"{name!r} is {array.dtype} in batch {number}, and must be {dtype}")
        inputs[name] = array.astype(dtype, copy=False)
    return inputs if any(array.size for array in inputs.values()) else None


def _with_statistics(model: Model, pooled: _Statistics) -> Model:
    """Store each statistic under its old name, or under a new one if something else reads that."""
    scope, norms = stored_norms(model)
    graph = scope.graph
    for norm in norms:
        graph.release([norm.mean, norm.var])
    writer = Writer(graph, scope)

    names: dict[tuple[str, str], list[str]] = {}
    claimed: set[str] = set()
    for norm in norms:
        if (key := (norm.mean, norm.var)) in names:
            continue
        names[key] = []
        for old, values in zip(key, (pooled[key].mean, pooled[key].var), strict=True):
            if (producer := graph.values[old].producer) is None:
                raise FoldError(f"{norm.node} stores no statistics: {old!r} is a graph input")
            name = old if producer.removed and old not in claimed else graph.fresh_name(old)
            claimed.add(name)
            dtype = norm.statistics_dtype or norm.parameter_dtype
            shape = [size or -1 for size in graph.shape(old) or [None]]  # no vector, if spatial=0
            writer.store(rounded(values, dtype, "statistic").reshape(shape), name)
            names[key].append(name)

    by_node = {norm.node: norm for norm in norms}
    for node in graph:
        if node in by_node:
            statistics = names[by_node[node].mean, by_node[node].var]
            writer.like(node.source, [*node.reads[:3], *statistics], node.source.output)
        else:
            writer.copy(node)
    return writer.finish()
