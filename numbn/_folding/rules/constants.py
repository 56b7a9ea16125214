"""Which values of a graph are constant, and what they hold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..algebra import Array, FoldError, as_floats
from .roles import Arithmetic, Scaling, Sum
from .view import Graph, Node, Reading

# A few bytes can describe a constant of any size. So evaluation may make LIMIT numbers in all,
# and _PER_STORED more for each number that it reads from the file.
LIMIT = 2**28
_PER_STORED = 4

# By the names of operators in ONNX and TensorFlow, which mean the same where both have them.
ARITHMETIC: dict[str, Arithmetic] = {
    "Add": "add",
    "AddV2": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",
    "RealDiv": "div",
}


def _total_size(*arrays: Array) -> int:
    return sum(array.size for array in arrays)


class Recipe(NamedTuple):
    """How to `compute` a constant from a node's inputs, and how many numbers that makes."""

    compute: Callable[..., Any]
    cost: Callable[..., int] = _total_size


IDENTITY = Recipe(lambda x: x, lambda x: 0)


def stored(load: Callable[[], Array], count: int) -> Recipe:
    """Read a constant of which the file holds all `count` numbers."""
    return Recipe(load, lambda: -_PER_STORED * count)


def cast(x: Array, dtype: np.dtype[Any]) -> Array:
    if x.dtype.itemsize == 1 and x.dtype != bool:
        as_floats(x, "stored array")  # the first step of dequantizing it
    return x.astype(dtype)


def count(shape: Sequence[int] | Array) -> int:
    """Return the number of elements in an array of this shape, which cannot overflow."""
    return math.prod(abs(int(size)) for size in shape)


@dataclass
class _Budget:
    left: int = LIMIT


class Constants:
    """The constants of a graph, each evaluated when it is first asked for.

    `recipe_of` returns how to evaluate a node, or None if it cannot. It may also raise a FoldError
    whose message completes a sentence like "its weight ...". `operands` names the values whose
    contents a node needs. For a subgraph, `within` is the constants of the graph around it: both
    count against one `LIMIT`.
    """

    def __init__(
        self,
        graph: Graph,
        recipe_of: Callable[[Node], Recipe | None],
        *,
        operands: Callable[[Node], Sequence[str]] = attrgetter("reads"),
        within: "Constants | None" = None,
    ) -> None:
        self._graph = graph
        self._operands = operands
        self._recipes: dict[str, Recipe] = {}
        self._why_not: dict[str, str] = {}
        self._arrays: dict[str, Array] = {}
        self._budget: _Budget = within._budget if within else _Budget()
        for node in graph:
            try:
                self._recipes[node.writes[0]] = self._checked_recipe(node, recipe_of)
            except FoldError as reason:
                self._why_not.update(dict.fromkeys(node.writes, str(reason)))

    def __contains__(self, name: str) -> bool:
        return name in self._recipes

    def get(self, name: str, what: str) -> Array:
        """Return the constant `name`, or refuse in words that call it `what`."""
        try:
            self._require(name)
            return self._evaluate(name)
        except FoldError as reason:
            raise FoldError(f"its {what} {reason}") from None

    def floats(self, name: str, what: str) -> Array:
        return as_floats(self.get(name, what), what)

    def matrix(self, name: str) -> Array:
        """Return the weight of a matrix product."""
        weight = as_floats(self.get(name, "second operand"), "weight")
        if weight.ndim != 2:
            raise FoldError("its weight is not a matrix")
        return weight

    def _arithmetic(self, node: Node, op: Arithmetic) -> Reading | None:
        """Read a node that combines two values, if one of them is constant."""
        first, second = node.reads
        left = first in self
        x, name = (second, first) if left else (first, second)
        if name not in self:
            return None
        constant = self.floats(name, "constant")
        if op in ("mul", "div") and 1 < constant.size == max(constant.shape, default=0):
            node.listed_as = "vector product"
        scaling = Scaling.of_arithmetic(op, constant, self._graph.shape(x), left=left)
        return Reading(scaling, [x], [name])

    def arithmetic_or_sum(self, node: Node, op: Arithmetic) -> Reading | None:
        """Read a node that combines two values, also if it adds or subtracts two that vary."""
        if (reading := self._arithmetic(node, op)) or op not in ("add", "sub"):
            return reading
        return Reading(Sum((1, 1 if op == "add" else -1)), node.reads)

    def _require(self, name: str) -> None:
        if name not in self:
            raise FoldError(self._why_not.get(name, "is not constant"))

    def _checked_recipe(self, node: Node, recipe_of: Callable[[Node], Recipe | None]) -> Recipe:
        for name in self._operands(node):
            self._require(name)
        if len(node.writes) != 1 or (result := recipe_of(node)) is None:
            raise FoldError(f"comes from {node}, which numbn does not evaluate")
        return result

    def _evaluate(self, target: str) -> Array:
        stack = [target]
        while stack:
            name = stack.pop()
            node = self._graph.values[name].producer
            assert node is not None
            if name in self._arrays:
                continue
            if missing := [read for read in self._operands(node) if read not in self._arrays]:
                stack += [name, *missing]
            else:
                self._arrays[name] = self._compute(node, self._recipes[name])
        return self._arrays[target]

    def _compute(self, node: Node, recipe: Recipe) -> Array:
        arrays = [self._arrays[name] for name in self._operands(node)]
        try:
            if (cost := recipe.cost(*arrays)) <= self._budget.left:
                self._budget.left -= cost
                with np.errstate(all="ignore"):  # what is not finite is refused where it is used
                    return np.asarray(recipe.compute(*arrays))
        except FoldError as refusal:
            raise FoldError(f"cannot be evaluated, as {refusal}") from None
        raise FoldError(f"is past the limit on evaluating constants, {LIMIT:,} numbers")
