"""Measuring the statistics of a model's norms again, on new data."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from ...fold import FoldError
from ...fold._floats import Array, rounded
from .._training import Estimate, write_training
from . import files, protos
from .read import stored_norms
from .runtime import Session, required_inputs
from .write import Writer


@dataclass
class _Pool:
    """The mean and the biased variance of all batches so far."""

    count: int = 0
    mean: Any = 0.0
    var: Any = 0.0

    def add(self, count: int, mean: Array, var: Array) -> None:
        self.count += count
        share, step = count / self.count, mean.astype(np.float64) - self.mean
        self.mean = self.mean + share * step
        self.var = (1 - share) * (self.var + share * step**2) + share * var.astype(np.float64)


def recalibrate(
    model: onnx.ModelProto, batches: Iterable[Mapping[str, ArrayLike]]
) -> onnx.ModelProto:
    if isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of mappings: put a single one in a list")
    if any(map(onnx.external_data_helper.uses_external_data, protos.tensors(model))):
        raise FoldError("the model's external data was not loaded")
    graph, norms = stored_norms(model)
    training, estimates = write_training(graph, norms, model, Writer, None)
    if not estimates:
        raise FoldError("the model has no inference norm to recalibrate")

    # Norms that read the same mean and variance are one layer, used more than once.
    pools = {(norm.mean, norm.var): _Pool() for norm in norms}
    outputs = []
    for estimate in estimates:
        size = graph.fresh_name(f"{estimate.mean}/size")
        training.graph.node.append(onnx.helper.make_node("Size", [estimate.norm.x], [size]))
        training.graph.output.append(
            onnx.helper.make_tensor_value_info(size, onnx.TensorProto.INT64, [])
        )
        outputs += [size, estimate.mean, estimate.var]

    with tempfile.TemporaryDirectory(prefix="numbn-") as folder:
        files.save(training, path := Path(folder, "training.onnx"))
        session = Session(path, "the model")
        for number, batch in enumerate(batches, 1):
            if inputs := _inputs(model, batch, number):
                results = iter(session.run(inputs, outputs))
                for estimate, *found in zip(estimates, results, results, results, strict=True):
                    _add(pools, estimate, *found, number=number)
    if not all(pool.count for pool in pools.values()):
        raise FoldError("there is no data to recalibrate on")
    return _with_statistics(model, pools)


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


def _add(
    pools: dict[tuple[str, str], _Pool],
    estimate: Estimate,
    size: Array,
    mean: Array,
    var: Array,
    *,
    number: int,
) -> None:
    norm = estimate.norm
    if not (np.isfinite(mean).all() and np.isfinite(var).all()):
        raise FoldError(f"batch {number} gives {norm.node} statistics that are not finite")
    pools[norm.mean, norm.var].add(int(size) // mean.size, mean, var)


def _with_statistics(
    model: onnx.ModelProto, pools: dict[tuple[str, str], _Pool]
) -> onnx.ModelProto:
    """Store each statistic under its old name, or under a new one if something else reads that."""
    graph, norms = stored_norms(model)
    for norm in norms:
        graph.release([norm.mean, norm.var])
    writer = Writer(graph, model)

    names: dict[tuple[str, str], list[str]] = {}
    claimed: set[str] = set()
    for norm in norms:
        if (key := (norm.mean, norm.var)) in names:
            continue
        names[key] = []
        for old, values in zip(key, (pools[key].mean, pools[key].var), strict=True):
            if (producer := graph.values[old].producer) is None:
                raise FoldError(f"{norm.node} stores no statistics: {old!r} is a graph input")
            name = old if producer.removed and old not in claimed else graph.fresh_name(old)
            claimed.add(name)
            dtype = norm.statistics_dtype or norm.parameter_dtype
            writer.store(rounded(values, dtype, "statistic"), name)
            names[key].append(name)

    by_node = {norm.node: norm for norm in norms}
    for node in graph:
        if node in by_node:
            statistics = names[by_node[node].mean, by_node[node].var]
            writer.like(node.source, [*node.reads[:3], *statistics], node.source.output)
        else:
            writer.copy(node)
    return writer.finish()
