"""Whether two watched runs took the same steps, before a fold and after it.

Outputs would not tell: rounding alone can reorder a detector's boxes, and hide a small fault.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import fx

from ..._folding.algebra import FoldError
from .calls import is_layer
from .watching import Watch


class Step(NamedTuple):
    node: fx.Node
    scope: str
    function: str


def steps_of(watch: Watch) -> list[Step]:
    """Return the calls that make a tensor from the inputs or from a layer.

    Others may differ from run to run: a cache fills, or TorchScript optimizes its operators.
    """
    varying, steps = set(watch.inputs), []
    for node, scope in watch.scopes.items():
        if is_layer(node) or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            is_optional = node.target == "contiguous" or isinstance(
                node.target, torch._ops.OpOverload
            )
            if node in watch.run.tensors and not is_optional:
                steps.append(Step(node, scope, getattr(node.target, "__name__", str(node.target))))
    return steps


def matched(
    before: list[Step], after: list[Step], gone: Collection[fx.Node], rebuilt: Collection[str]
) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Pair the nodes up, but for those that are `gone`, and those inside a `FoldedNorm`."""
    inside = {*rebuilt, *(f"{path}.act" for path in rebuilt)}
    before = [step for step in before if step.scope not in inside and step.node not in gone]
    after = [step for step in after if step.scope not in inside]
    if [step.function for step in before] != [step.function for step in after]:
        raise FoldError(
            "the model runs other functions without its norms, as if it asked for their classes "
            "or for its layers' biases. numbn.torch.fold makes a copy that does not ask"
        )
    return ((old.node, new.node) for old, new in zip(before, after, strict=True))
