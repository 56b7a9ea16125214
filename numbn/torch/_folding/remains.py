"""Taking the normalization out of a norm's module, and leaving whatever else the module does.

A forward of the norm's own is traced alone, with its children as leaves. What is left is made of
PyTorch's classes, so a folded model needs numbn only if it had numbn's layers.
"""

import inspect
import operator
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import fx, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from ..._folding.algebra import FoldError
from .._modules import Norm
from .calls import ARITHMETIC, call_of, is_pure, reads_shapes_only
from .folded_norm import FoldedNorm
from .modules import copied, function_of, why_sealed
from .tracing import Proxy, gist, skip_input_checks

ARRAYS = ("running_mean", "running_var", "weight", "bias")  # in the order of F.batch_norm
STATE = (*ARRAYS, "num_batches_tracked")
REMAINS = (nn.Identity, nn.Sequential, fx.GraphModule, FoldedNorm)
_RANKS = range(2, 6)
_GAP = "normalized"  # the name of the node that stands where the normalization was


class Parts(NamedTuple):
    """A norm's forward, cut in two."""

    eps: float
    ranks: Collection[int]  # of the inputs for which the first part is a batch norm
    rest: fx.Graph | None  # None for numbn's own layers, whose rest depends on the call


class Normalization(NamedTuple):
    """The nodes of one call of a norm that involve its arrays."""

    constants: list[fx.Node]  # the arrays, and what is computed from them alone
    steps: list[fx.Node]  # which apply those to a value

    @classmethod
    def among(cls, nodes: Iterable[fx.Node], arrays: Iterable[fx.Node]) -> "Normalization":
        constants, steps = dict.fromkeys(arrays), []
        for node in nodes:
            are_constant = [source in constants for source in _operands(node)]
            if reads_shapes_only(node) or not any(are_constant):
                continue
            if all(are_constant):
                constants[node] = None
            else:
                steps.append(node)
        return cls(list(constants), steps)

    @property
    def input(self) -> fx.Node:
        return next(node for node in _operands(self.steps[0]) if node not in self.constants)


def dissect(norm: nn.Module, absent: Collection[str] | None = None) -> Parts:
    """Cut up `norm`, for calls in which the `absent` arguments are None, or say why not."""
    if reason := why_sealed(norm):
        raise FoldError(f"it {reason}")
    if function_of(norm):
        graph = fx.Graph()
        graph.output(
            graph.create_node("call_method", "contiguous", (graph.placeholder("input"),), name=_GAP)
        )
        return Parts(cast(float, norm.eps), _RANKS, None if isinstance(norm, Norm) else graph)

    stand_in = copied(norm).eval()
    graph = _trace(stand_in, absent)
    arrays = [node for node in graph.find_nodes(op="get_attr") if node.target in STATE]
    found = Normalization.among(graph.nodes, arrays)
    if not _is_plain(found, stand_in) or not (ranks := _ranks(found, stand_in, graph)):
        raise FoldError("its forward does not use its arrays as a batch norm does")
    eps = _eps(found, stand_in)
    _cut(found, graph)
    return Parts(eps, ranks, graph)


def take_out(norm: nn.Module, parts: Parts, *, contiguous: bool = False) -> None:
    """Turn `norm` into its rest. It stays the same object, for all that refer to it.

    With `contiguous` it copies an input that is not so, as the norm did.
    """
    if parts.rest is None:
        new: nn.Module = FoldedNorm(getattr(norm, "activation", None), contiguous)
    else:
        new = _module(norm, parts.rest, contiguous)
    norm.__class__ = type(new)
    for name in STATE:
        if hasattr(norm, name):
            delattr(norm, name)
    vars(norm).update(vars(new) | vars(norm))
    for name, child in new.named_children():
        if name not in norm._modules:
            norm.add_module(name, child.train(norm.training))
    if isinstance(norm, fx.GraphModule):
        norm.graph.owning_module = norm


def _module(norm: nn.Module, rest: fx.Graph, contiguous: bool) -> nn.Module:
    graph, values = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in rest.nodes:
        if node.name == _GAP and not contiguous:
            values[node] = values[node.all_input_nodes[0]]
        else:
            values[node] = graph.node_copy(node, values.__getitem__)

    nodes = list(graph.nodes)
    is_chain = all(b.args == (a,) and not b.kwargs for a, b in pairwise(nodes))
    steps = [(node.op, node.target) for node in nodes[1:-1]]
    if is_chain and steps == [("call_module", name) for name in norm._modules]:
        return nn.Sequential() if steps else nn.Identity()
    return fx.GraphModule(norm, graph, f"Folded{type(norm).__name__}")


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, absent: Collection[str] | None) -> None:
        super().__init__()
        self._absent = absent

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return Proxy(node, self)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        forward, arguments = own_forward(self.root), dict[str, Any]()
        for name, parameter in list(inspect.signature(forward).parameters.items())[1:]:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or (
                parameter.default is None and self._absent is None
            ):
                raise FoldError(f"what it does depends on {name!r}")
            default = () if parameter.default is parameter.empty else (parameter.default,)
            arguments[name] = self.create_proxy("placeholder", name, default, {})
        for name in self._absent or ():
            is_none = self.create_proxy("call_function", operator.is_, (arguments[name], None), {})
            torch._assert(is_none, f"folded for {name}=None only")
            arguments[name] = None
        return lambda: forward(self.root, **arguments), []


def own_forward(norm: nn.Module) -> Any:
    """Return the forward of the class that `norm` had before it was converted."""
    kind = type(norm)
    return vars(kind).get("_converted_from", kind).forward


def _trace(norm: nn.Module, absent: Collection[str] | None) -> fx.Graph:
    if "forward" in vars(norm):
        raise FoldError("its forward has been replaced")
    skip_input_checks(norm)
    before = tree_leaves(vars(norm))
    try:
        graph = _Tracer(absent).trace(norm)
    except Exception as error:  # it comes from the user's code
        raise FoldError(f"its forward cannot be traced ({gist(error)})") from error
    if list(map(id, before)) != list(map(id, tree_leaves(vars(norm)))):
        raise FoldError("its forward keeps values, or makes tensors of its own")
    return graph


def _is_plain(found: Normalization, norm: nn.Module) -> bool:
    """Tell whether the steps are one batch norm, or a row of arithmetic that nothing else sees."""
    calls = [call_of(step, norm) for step in found.steps]
    functions = [call.function if call and not call.module else None for call in calls]
    return (
        (functions == ["batch_norm"] or (bool(calls) and set(functions) <= set(ARITHMETIC)))
        and all(node.op == "get_attr" or is_pure(node) for node in found.constants)
        and all(list(a.users) == [b] for a, b in pairwise(found.steps))
    )


def _eps(found: Normalization, norm: nn.Module) -> float:
    """Frozen norms may have their eps in the code alone: it is the number that they add."""
    for node in (*found.steps, *found.constants):
        match call_of(node, norm):
            case ("batch_norm", arguments, _):
                return arguments.get("eps", 1e-5)
            case ("add", {"other": float(eps)} | {"input": float(eps)}, _):
                return eps
    return 0.0


def _ranks(found: Normalization, norm: nn.Module, graph: fx.Graph) -> list[int]:
    """Compare the steps with PyTorch's norm, on values that would show any difference."""
    generator = torch.Generator().manual_seed(0)
    arrays: list[Any] = [getattr(norm.to("cpu", torch.float32), name, None) for name in ARRAYS]
    for name, array in zip(ARRAYS, arrays, strict=True):
        if isinstance(array, torch.Tensor):
            values = torch.randn(array.shape, generator=generator, device="cpu")
            array.data = values.square() / 1000 + 1e-5 if name == "running_var" else values

    mean, var, gamma, beta = arrays
    needed = {*found.constants, *found.steps}
    ranks = []
    for rank in _RANKS:
        with suppress(Exception):  # the steps do not fit such an input
            shape = (2, len(mean)) + (3,) * (rank - 2)
            x = torch.randn(shape, generator=generator, device="cpu")
            runner = fx.Interpreter(norm, graph=graph)
            runner.env = {found.input: x}
            for node in graph.nodes:
                if node in needed or (reads_shapes_only(node) and node.args[0] in runner.env):
                    runner.env[node] = runner.run_node(node)
            expected = functional.batch_norm(x, mean, var, gamma, beta, eps=_eps(found, norm))
            torch.testing.assert_close(runner.env[found.steps[-1]], expected, rtol=1e-4, atol=1e-3)
            ranks.append(rank)
    return ranks


def _cut(found: Normalization, graph: fx.Graph) -> None:
    """Leave a gap for the normalization, and drop the checks of its input."""
    with graph.inserting_after(found.steps[-1]):
        gap = graph.create_node("call_method", "contiguous", (found.input,), name=_GAP)
    found.steps[-1].replace_all_uses_with(gap)
    own = {*found.constants, *found.steps}
    for node in reversed(graph.nodes):
        is_check = node.target is torch._assert and node.args[0].target is not operator.is_
        is_question = reads_shapes_only(node) or node.target in (operator.eq, operator.getitem)
        if not node.users and (node in own or is_check or is_question):
            graph.erase_node(node)
        elif node in own:
            raise FoldError("its forward needs its arrays for more than normalizing")


def _operands(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if not reads_shapes_only(source)]
