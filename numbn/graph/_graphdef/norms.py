"""Finding the inference norms of a GraphDef, also where freezing has taken them apart."""

from collections.abc import Iterator
from itertools import permutations

from ...fold import FoldError
from .._constants import Constants
from .._training import StoredNorm
from .._view import MALFORMED, Graph, Node, malformed
from . import protos
from .constants import IDENTITIES, operation
from .protos import GraphDef, attribute
from .read import NORMS, connect, is_training, norm_arguments

_ADDS = ("Add", "AddV2")


def stored_norms(model: GraphDef) -> tuple[Graph, list[StoredNorm]]:
    graph = connect(model, [])
    finder = _Finder(graph)
    norms = []
    for node in graph:
        try:
            if node.op in NORMS and not is_training(node):
                norms.append(finder.fused(node))
            elif norm := next(finder.frozen(node), None):
                norms.append(norm)
        except FoldError as refusal:
            raise FoldError(f"{node} cannot be converted, as {refusal}") from None
        except MALFORMED as error:
            raise malformed(node) from error
    return graph, norms


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.constants = Constants(graph, operation)

    def fused(self, node: Node) -> StoredNorm:
        x, gamma, beta, mean, var, eps = norm_arguments(node)
        code = attribute(node.source, "T")
        dtype, parameters = map(protos.dtype_of, (code, attribute(node.source, "U", code)))
        rank = len(attribute(node.source, "data_format", b"NHWC"))
        axis = rank + protos.channel_axis(node.source)
        statistics = self._origin(mean), self._origin(var)
        return StoredNorm(
            *(node, x, gamma, beta, *statistics, eps, dtype, parameters),
            view=None,
            rank=rank,
            axis=axis,
        )

    def frozen(self, node: Node) -> Iterator[StoredNorm]:
        """Match `x·s + (β − mean·s)` with `s = γ·rsqrt(var + eps)`. Gamma and beta are optional."""
        for product, shift in self._either_way(node.name, *_ADDS):
            for x, scale in self._either_way(product, "Mul"):
                if x in self.constants:
                    continue
                for gamma, var, eps in self._scales(scale):
                    for beta, mean in self._shifts(shift, scale):
                        yield self._frozen_norm(node, x, gamma, beta, mean, var, eps)

    def _scales(self, scale: str) -> Iterator[tuple[str | None, str, float]]:
        for root, gamma in [(scale, None), *self._either_way(scale, "Mul")]:
            for total in self._operands(root, "Rsqrt"):
                for var, eps in self._either_way(total, *_ADDS):
                    if eps in self.constants and not (value := self.constants.get(eps, "eps")).ndim:
                        yield gamma, var, float(value)

    def _shifts(self, shift: str, scale: str) -> Iterator[tuple[str | None, str]]:
        match self._operands(shift, "Sub"):
            case [beta, product]:
                yield from ((beta, m) for m, s in self._either_way(product, "Mul") if s == scale)
        for negated, other in self._either_way(shift, "Mul"):
            if other == scale:
                yield from ((None, mean) for mean in self._operands(negated, "Neg"))

    def _frozen_norm(
        self,
        node: Node,
        x: str,
        gamma: str | None,
        beta: str | None,
        mean: str,
        var: str,
        eps: float,
    ) -> StoredNorm:
        # Keras gives the statistics the input's rank, unless the channels come last.
        shape = self.constants.get(mean, "mean").shape
        axes = [axis for axis, size in enumerate(shape) if size != 1] or [len(shape) - 1]
        is_last = axes == [len(shape) - 1]
        if len(axes) > 1 or not shape or not (is_last or shape[0] == 1):
            raise FoldError(f"its statistics have the shape {shape}")
        dtype = protos.dtype_of(attribute(node.source, "T"))
        return StoredNorm(
            *(node, x, gamma, beta, self._origin(mean), self._origin(var), eps, dtype, dtype),
            view=[-1, shape[-1]] if is_last else None,
            rank=2 if is_last else len(shape),
            axis=1 if is_last else axes[0],
        )

    def _operands(self, name: str, *ops: str) -> list[str]:
        producer = self.graph.values[name].producer
        return producer.reads if producer and producer.op in ops else []

    def _either_way(self, name: str, *ops: str) -> list[tuple[str, str]]:
        return list(permutations(self._operands(name, *ops)[:2], 2))

    def _origin(self, name: str) -> str:
        """Go back to where a statistic is stored."""
        while operands := self._operands(name, *IDENTITIES, "Cast", "Reshape", "ReadVariableOp"):
            name = operands[0]
        return name
