"""Finding the inference norms of a GraphDef, also where freezing has taken them apart."""

from collections.abc import Iterator
from itertools import permutations

from ...algebra import FoldError, about
from ...rules import Constants, Graph, Node, StoredNorm, checking
from . import protos
from .constants import IDENTITIES, recipe
from .protos import GraphDef, attribute
from .read import NORMS, is_training, norm_arguments, read

_ADDS = ("Add", "AddV2")
_PASS_ON = (*IDENTITIES, "Cast", "ReadVariableOp", "Reshape", "Squeeze")


def stored_norms(model: GraphDef) -> tuple[Graph, list[StoredNorm]]:
    graph = read(model, [])
    finder = _Finder(graph)
    norms = []
    for node in graph:
        with checking(node), about(f"{node} cannot be converted"):
            if node.op in NORMS and not is_training(node):
                norms.append(finder.fused(node))
            elif norm := next(finder.frozen(node), None):
                norms.append(norm)
    return graph, norms


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.constants = Constants(graph, recipe)

    def fused(self, node: Node) -> StoredNorm:
        x, gamma, beta, mean, var, eps = norm_arguments(node)
        code = attribute(node.source, "T")
        rank = len(attribute(node.source, "data_format", b"NHWC"))
        return StoredNorm(
            node=node,
            x=x,
            gamma=gamma,
            beta=beta,
            mean=self._origin(mean),
            var=self._origin(var),
            eps=eps,
            dtype=protos.dtype_of(code),
            parameter_dtype=protos.dtype_of(attribute(node.source, "U", code)),
            view=None,
            rank=rank,
            axis=rank + protos.channel_axis(node.source),
        )

    def frozen(self, node: Node) -> Iterator[StoredNorm]:
        """Match `x·s + (β − mean·s)` with `s = γ·rsqrt(var + eps)`. Gamma and beta are optional."""
        for product, shift in self._either_way(node.name, *_ADDS):
            for x, scale in self._either_way(product, "Mul"):
                if x in self.constants:
                    continue
                for gamma, var, eps in self._scales(scale):
                    for beta, mean in self._shifts(shift, scale):
                        # A layer norm has the same form, but measures its mean.
                        if not self._operands(self._origin(mean), "Mean"):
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
        shape = self.constants.get(mean, "mean").shape
        axes = [axis for axis in range(-len(shape), 0) if shape[axis] != 1] or [-1]
        view = [-1, *shape[-1:]] if axes == [-1] else None
        known = view or self.graph.shape(x)
        # Where the input's rank is unknown, go by Keras, which gives it to the statistics too.
        rank = len(known or shape)
        if len(axes) > 1 or not shape or rank + axes[0] < (0 if known else 1):
            raise FoldError(f"its statistics have the shape {shape}")
        dtype = protos.dtype_of(attribute(node.source, "T"))
        return StoredNorm(
            node=node,
            x=x,
            gamma=gamma,
            beta=beta,
            mean=self._origin(mean),
            var=self._origin(var),
            eps=eps,
            dtype=dtype,
            parameter_dtype=dtype,
            view=view,
            rank=rank,
            axis=rank + axes[0],
        )

    def _operands(self, name: str, *ops: str) -> list[str]:
        producer = self.graph.values[name].producer
        return producer.reads if producer and producer.op in ops else []

    def _either_way(self, name: str, *ops: str) -> list[tuple[str, str]]:
        return list(permutations(self._operands(name, *ops)[:2], 2))

    def _origin(self, name: str) -> str:
        """Go back to where a statistic is stored."""
        while operands := self._operands(name, *_PASS_ON):
            name = operands[0]
        return name
