"""A model as a graph, and what one run of it on the example inputs shows."""

from dataclasses import dataclass, field, is_dataclass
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
    is_contiguous: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Seen":
        is_contiguous = tensor.layout == torch.strided and tensor.is_contiguous()
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device, is_contiguous)


@dataclass
class Run:
    tensors: dict[fx.Node, Seen] = field(default_factory=dict)  # for each node that gives one
    in_place: set[fx.Node] = field(default_factory=set)  # the nodes that change an argument
    constants: dict[fx.Node, torch.Tensor] = field(default_factory=dict)  # of attributes alone
    changed: set[fx.Node] = field(default_factory=set)  # the constants that did not stay so
    changed_attributes: set[str] = field(default_factory=set)
    outliving: set[fx.Node] = field(default_factory=set)  # still held once the call is over
    unsettled: set[fx.Node] = field(default_factory=set)  # numbers that they take may be computed

    def note_changes(self, before: nn.Module, after: nn.Module) -> None:
        """Compare by value, since a norm updates its statistics without counting a version."""
        new = dict(tensors_of(after))
        for name, old in tensors_of(before):
            if name not in new or not _identical(old, new[name]):
                self.changed_attributes.add(name)
        for node in self.constants:
            if node.op == "get_attr" and node.target in self.changed_attributes:
                self.changed.add(node)


@dataclass(frozen=True)
class Trace:
    model: nn.Module  # a copy of the user's
    graph: fx.Graph
    scopes: dict[fx.Node, str]  # the module whose forward made each node
    sealed: dict[str, str]  # why these modules must be called as they are, to follow "which"
    run: Run


class Observer(fx.Interpreter):
    """Runs `graph` on a copy of `model`."""

    def __init__(self, model: nn.Module, graph: fx.Graph) -> None:
        super().__init__(copied(model), graph=graph)
        self.extra_traceback = False
        self.seen = Run()
        self._original = model
        self._versions: dict[fx.Node, int] = {}

    def run(self, *args: Any, **options: Any) -> Any:
        result = super().run(*args, **options)
        self.seen.note_changes(self._original, self.module)
        for node, tensor in self.seen.constants.items():
            if tensor._version != self._versions[node]:
                self.seen.changed.add(node)
        return result

    def run_node(self, n: fx.Node) -> Any:
        arguments = tensors_in([self.env[source] for source in n.all_input_nodes])
        versions = [tensor._version for tensor in arguments]
        result = super().run_node(n)
        if versions != [tensor._version for tensor in arguments]:
            self.seen.in_place.add(n)
        if isinstance(result, torch.Tensor):
            self.seen.tensors[n], constants = Seen.of(result), self.seen.constants
            if n.op == "get_attr" or (
                is_pure(n) and all(source in constants for source in n.all_input_nodes)
            ):
                constants[n], self._versions[n] = result, result._version
        return result


def agree(found: Any, expected: Any) -> bool:
    """Compare the tensors of two outputs, as closely as two runs of one model agree."""
    try:
        torch.testing.assert_close(tensors_in(found), tensors_in(expected), equal_nan=True)
    except AssertionError:
        return False
    return True


def tensors_in(structure: Any) -> list[torch.Tensor]:
    tensors = []
    for leaf in tree_leaves(structure):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif isinstance(leaf, dict):  # a subclass
            tensors += tensors_in(list(leaf.values()))
        elif is_dataclass(leaf):
            tensors += tensors_in([getattr(leaf, name) for name in leaf.__dataclass_fields__])
    return tensors


def _identical(before: torch.Tensor, after: torch.Tensor) -> bool:
    if before.layout != torch.strided:
        return True  # never folded
    return torch.equal(before, after) or bool(before.is_floating_point() and before.isnan().any())
