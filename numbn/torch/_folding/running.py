"""One run of a trace on the example inputs, and what it shows."""

from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.utils._pytree import tree_leaves

from .calls import is_pure
from .modules import copied, tensors_of


class Seen(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Observer(fx.Interpreter):
    """Runs `graph` on a copy of `model`."""

    def __init__(self, model: nn.Module, graph: fx.Graph) -> None:
        super().__init__(copied(model), graph=graph)
        self.extra_traceback = False
        self.tensors: dict[fx.Node, Seen] = {}  # for each node that gives one
        self.in_place: set[fx.Node] = set()  # the nodes that change an argument
        self.constants: dict[fx.Node, torch.Tensor] = {}  # what is computed from attributes alone
        self.changed: set[fx.Node] = set()  # those of the constants that did not stay so
        self.changed_attributes: set[str] = set()
        self._original = model
        self._versions: dict[fx.Node, int] = {}

    def run(self, *args: Any, **options: Any) -> Any:
        result = super().run(*args, **options)
        # By value: a norm updates its statistics without counting a version.
        after = dict(tensors_of(self.module))
        for name, before in tensors_of(self._original):
            if name not in after or not _identical(before, after[name]):
                self.changed_attributes.add(name)
        for node, tensor in self.constants.items():
            is_updated = node.op == "get_attr" and node.target in self.changed_attributes
            if is_updated or tensor._version != self._versions[node]:
                self.changed.add(node)
        return result

    def run_node(self, n: fx.Node) -> Any:
        arguments = _tensors_in([self.env[source] for source in n.all_input_nodes])
        versions = [tensor._version for tensor in arguments]
        result = super().run_node(n)
        if versions != [tensor._version for tensor in arguments]:
            self.in_place.add(n)
        if isinstance(result, torch.Tensor):
            self.tensors[n] = Seen(tuple(result.shape), result.dtype, result.device)
            if n.op == "get_attr" or (
                is_pure(n) and all(source in self.constants for source in n.all_input_nodes)
            ):
                self.constants[n], self._versions[n] = result, result._version
        return result


def agree(found: Any, expected: Any) -> bool:
    """Compare the tensors of two outputs, as closely as two runs of one model agree."""
    try:
        torch.testing.assert_close(_tensors_in(found), _tensors_in(expected), equal_nan=True)
    except AssertionError:
        return False
    return True


def _tensors_in(structure: Any) -> list[torch.Tensor]:
    tensors = []
    for leaf in tree_leaves(structure):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif isinstance(leaf, dict):  # a subclass
            tensors += _tensors_in(list(leaf.values()))
        elif is_dataclass(leaf):
            tensors += _tensors_in([getattr(leaf, name) for name in leaf.__dataclass_fields__])
    return tensors


def _identical(before: torch.Tensor, after: torch.Tensor) -> bool:
    if before.layout != torch.strided:
        return True  # never folded
    return torch.equal(before, after) or bool(before.is_floating_point() and before.isnan().any())
