"""Measuring the statistics of a model's norms again, on new data.

A norm's inputs depend on the statistics of the norms before it. So the norms are measured in
stages, each in a pass over all the data, with the earlier ones already at their new statistics.
Nothing is ever normalized by a batch, so the order and the sizes of the batches do not matter.
"""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike

import numbn  # its names load on first use, so folding does not import Numba

from ...algebra import Array, FoldError, rounded
from ...rules import Graph, Node, StoredNorm, check_all_in_reach
from . import files, protos, samples
from .model import Model
from .runtime import Session, required_inputs
from .scope import INITIALIZER, Scope
from .training import stored_norms
from .write import Writer

# By the names of a mean and a variance. Norms that read the same two are one layer, used again.
_Statistics: TypeAlias = dict[tuple[str, str], "numbn.Moments"]
_Measured: TypeAlias = dict[Node, tuple[StoredNorm, "numbn.Moments"]]


def recalibrate(
    source: onnx.ModelProto | Model,
    batches: Iterable[Mapping[str, ArrayLike]],
    progress: Callable[[str], None] = lambda step: None,
) -> Any:
    if isinstance(batches, Mapping):
        raise TypeError("batches must be an iterable of mappings: put a single one in a list")
    model = Model.of(source)
    if not all(map(model.has_data, protos.tensors(model.proto))):
        raise FoldError("the model's external data was not loaded")
    scope, norms = stored_norms(model)
    check_all_in_reach(scope.graph)
    if not norms:
        raise FoldError("the model has no inference norm to recalibrate")

    measured: _Measured = {}
    with tempfile.TemporaryDirectory(prefix="numbn-") as folder, tempfile.TemporaryFile() as spool:
        data = _Data(spool, model.proto, batches)
        stages = _stages(scope.graph, norms)
        for number, stage in enumerate(stages, 1):
            progress(f"pass {number} of {len(stages)}")
            names = list(dict.fromkeys(norm.x for norm in stage))
            files.save(_part_making(names, scope, measured), path := Path(folder, "part.onnx"))
            measured |= _measure(stage, names, Session(path, "the model"), data)

    pooled: _Statistics = {}
    for norm, moments in measured.values():
        key = norm.mean, norm.var
        pooled[key] = pooled[key].merge(moments) if key in pooled else moments
    for norm in norms:
        if pooled[norm.mean, norm.var].count <= data.full_weight:
            raise FoldError(f"{norm.node} sees one value in each channel, which has no variance")
    return _with_statistics(model, pooled).like(source)


class _Data:
    """The batches, kept in a temporary file so that each pass can read them again.

    A model with a fixed batch size gets each leftover sample as a batch of copies of it. That
    batch has weight 1, and all others have the `full_weight`.
    """

    def __init__(
        self, spool: IO[bytes], model: onnx.ModelProto, batches: Iterable[Mapping[str, ArrayLike]]
    ) -> None:
        size = samples.fixed_batch_size(model)
        self._spool, self._length, self.full_weight = spool, 0, size or 1
        for number, batch in enumerate(batches, 1):
            if (inputs := _inputs(model, batch, number)) is not None:
                for part, is_copies in samples.cut_to_size(inputs, size):
                    pickle.dump((number, 1 if is_copies else self.full_weight, part), spool)
                    self._length += 1
        if not self._length:
            raise FoldError("there is no data to recalibrate on")

    def __iter__(self) -> Iterator[tuple[int, int, dict[str, Array]]]:
        """Yield each batch's number, weight and inputs."""
        self._spool.seek(0)
        return (pickle.load(self._spool) for _ in range(self._length))


def _stages(graph: Graph, norms: list[StoredNorm]) -> list[list[StoredNorm]]:
    """Group the norms by the most norms that lie before them on any path."""
    by_node = {norm.node: norm for norm in norms}
    depths: dict[str, int] = {}
    stages = defaultdict(list)
    for node in graph:
        depth = max((depths.get(name, 0) for name in node.reads), default=0)
        if node in by_node:
            stages[depth].append(by_node[node])
        depths |= dict.fromkeys(node.writes, depth + (node in by_node))
    return [stages[depth] for depth in sorted(stages)]


def _part_making(names: list[str], scope: Scope, measured: _Measured) -> Model:
    """Return the part of the model that makes these values, with the statistics measured so far."""
    needed, nodes = set(names), []
    for node in reversed(scope.graph.nodes):
        if not needed.isdisjoint(node.writes):
            needed.update(node.reads)
            nodes.append(node)

    part = Model.of(scope.model)
    body = part.proto.graph
    unused = {node.name for node in scope.graph if node.op == INITIALIZER} - needed
    for entries in (body.initializer, body.sparse_initializer, body.input):
        protos.drop(entries, unused.__contains__)
    del body.node[:], body.output[:], body.value_info[:]
    body.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for node in reversed(nodes):
        if not isinstance(node.source, onnx.NodeProto):
            continue
        copy = protos.copy_of(node.source)
        if node in measured:
            norm, moments = measured[node]
            for index, array in enumerate(_as_stored(moments, norm, scope.graph), start=3):
                copy.input[index] = name = scope.graph.fresh_name("statistic")
                value = part.tensor(array, name)
                body.node.append(onnx.helper.make_node("Constant", [], [name], value=value))
        body.node.append(copy)
    return part


def _measure(stage: list[StoredNorm], names: list[str], session: Session, data: _Data) -> _Measured:
    measured: _Measured = {}
    for number, weight, inputs in data:
        values = dict(zip(names, session.run(inputs, names), strict=True))
        for norm in stage:
            x = values[norm.x]
            x = x.reshape([size or x.shape[axis] for axis, size in enumerate(norm.view or ())])
            with np.errstate(all="ignore"):
                mean, var = x.mean((0, 2), np.float64), x.var((0, 2), np.float64)
            if not np.isfinite([mean, var]).all():
                raise FoldError(f"batch {number} gives {norm.node} statistics that are not finite")
            moments = numbn.Moments(weight * x.size // mean.size, mean, var)
            if norm.node in measured:
                moments = measured[norm.node][1].merge(moments)
            measured[norm.node] = norm, moments
    return measured


def _as_stored(moments: "numbn.Moments", norm: StoredNorm, graph: Graph) -> list[Array]:
    """Return the mean and the variance in the type and the shape that `norm` reads."""
    dtype = norm.statistics_dtype or norm.parameter_dtype
    shape = [size or -1 for size in graph.shape(norm.mean) or [None]]  # no vector, if spatial=0
    return [rounded(x, dtype, "statistic").reshape(shape) for x in (moments.mean, moments.var)]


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
        for old, values in zip(key, _as_stored(pooled[key], norm, graph), strict=True):
            if (producer := graph.values[old].producer) is None:
                raise FoldError(f"{norm.node} stores no statistics: {old!r} is a graph input")
            name = old if producer.removed and old not in claimed else graph.fresh_name(old)
            claimed.add(name)
            writer.store(values, name)
            names[key].append(name)

    by_node = {norm.node: norm for norm in norms}
    for node in graph:
        if node in by_node:
            statistics = names[by_node[node].mean, by_node[node].var]
            writer.like(node.source, [*node.reads[:3], *statistics], node.source.output)
        else:
            writer.copy(node)
    return writer.finish()
