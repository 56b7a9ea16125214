"""Taking the normalization out of a norm's module, and leaving whatever else the module does.

A forward of the norm's own is traced alone, with its children as leaves. What is left is made of
PyTorch's classes only.
"""

import inspect
import operator
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import fx, nn
from torch.nn import functional

from ..._folding.algebra import Array, FoldError
from ..._folding.algebra.tensors import to_tensor
from .. import _private
from .._composed import with_channel_axis
from .._modules import Norm
from .._private import CHILDREN
from .calls import ARITHMETIC, call_of, is_pure, reads_shapes_only
from .modules import ARRAYS, MARK, copied, function_of, reverted
from .tracing import Proxy, gist, skip_input_checks

STATE = (*ARRAYS, "num_batches_tracked")
GAP = "normalized"  # the name of the node that stands where the normalization was
_RANKS = range(2, 6)


class Parts(NamedTuple):
    """A norm's forward, cut in two: the normalization, and a graph of all the rest."""

    eps: float
    ranks: Collection[int]  # of the inputs for which the first part is a batch norm
    rest: fx.Graph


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


def dissect(norm: nn.Module, passed: Mapping[str, bool]) -> Parts:
    """Separate the normalization from the rest of the forward of `norm`, or raise `FoldError`.

    Besides the input, its calls have the arguments in `passed`: False for one that is None.
    """
    if type(norm).__call__ is not nn.Module.__call__:
        raise FoldError("its class has a __call__ of its own")
    if function_of(norm):
        return Parts(cast(float, norm.eps), _RANKS, _stock_rest(norm, passed))

    copy = copied(norm).eval()
    graph = _trace(copy, passed)
    arrays = [node for node in graph.find_nodes(op="get_attr") if node.target in STATE]
    found = Normalization.among(graph.nodes, arrays)
    if not _is_plain(found, copy) or not (ranks := _ranks(found, copy, graph)):
        raise FoldError("its forward does not use its arrays as a batch norm does")
    eps = _eps(found, copy)
    _cut(found, graph)
    return Parts(eps, ranks, graph)


def take_out(
    norm: nn.Module, parts: Parts, shift: Array | None, *, contiguous: bool = False
) -> None:
    """Replace `norm` with whatever it does besides normalizing. It stays the same object.

    It keeps its arrays, with the values that `neutral_state` gives them. With `contiguous` it
    copies an input that is not so, as the norm did.
    """
    reverted(norm)
    state = neutral_state(norm, parts.eps, shift)
    state[MARK] = state["running_var"].new_ones(())
    # Without its eps, code that would fold the neutral arrays a second time fails.
    for name in (*state, "eps"):
        with suppress(AttributeError):
            delattr(norm, name)
    new = _module(norm, parts.rest, contiguous)
    norm.__class__ = type(new)
    vars(norm).update(vars(new) | vars(norm))
    if isinstance(norm, fx.GraphModule):
        _keep_in_graph(norm, state)
    else:
        for name, tensor in state.items():
            norm.register_buffer(name, tensor)


def neutral_state(norm: nn.Module, eps: float, shift: Array | None) -> dict[str, torch.Tensor]:
    """Return the state in which `norm` only adds `shift`.

    A folded model saves this state for each norm that it has lost. The stock model ignores the
    biases that layers have gained, and its norms add the same. Where no shift can do that, `shift`
    is None and the arrays are empty, which every loader refuses.
    """
    values = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1 - eps}
    tensors = {name: getattr(norm, name, None) for name in STATE}
    state = {n: torch.full_like(t, values.get(n, 0)) for n, t in tensors.items() if t is not None}
    if shift is None:
        return state | {name: state[name][:0].clone() for name in ARRAYS if name in state}
    amount = to_tensor(shift).double()
    name, amount = ("bias", amount) if "bias" in state else ("running_mean", -amount)
    state[name].copy_(amount.reshape(state[name].shape))
    return state if state[name].isfinite().all() else neutral_state(norm, eps, None)


def _keep_in_graph(module: fx.GraphModule, state: dict[str, torch.Tensor]) -> None:
    """A copy or a pickle of a GraphModule keeps only the parameters that its code names."""
    module.graph.owning_module = module
    with module.graph.inserting_before(module.graph.output_node()):
        for name, tensor in state.items():
            if tensor.is_floating_point():
                module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
                module.graph.get_attr(name)
    module.recompile()


def may_change_answer(norm: nn.Module, question: str, *classes: Any) -> bool:
    """Tell whether `take_out` may change an attribute of `norm`, or a test for these classes."""
    if classes:
        with suppress(TypeError):  # the classes are not known
            kinds = type(norm), nn.Identity, nn.Sequential, fx.GraphModule
            return len({issubclass(kind, classes) for kind in kinds}) > 1
        return True
    is_lost = hasattr(type(norm), question) and not hasattr(nn.Module, question)
    return is_lost or question in ("__class__", "eps", "forward", "num_batches_tracked")


def _stock_rest(norm: nn.Module, passed: Mapping[str, bool]) -> fx.Graph:
    """Write out what a norm of PyTorch's or of numbn's does after normalizing."""
    graph = fx.Graph()
    x = graph.placeholder("input")
    names = ("residual", "mask") if passed else ()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    given = {name: fx.Proxy(graph.placeholder(name, default_value=None), tracer) for name in names}
    y: Any = fx.Proxy(graph.create_node("call_method", "contiguous", (x,), name=GAP), tracer)
    for name, value in given.items():
        if not passed.get(name):
            _check_is_none(tracer, value, name)
    if passed.get("residual"):
        y = y + given["residual"]
    if activation := getattr(norm, "activation", None) if isinstance(norm, Norm) else None:
        name, *settings = activation if isinstance(activation, tuple) else (activation,)
        y = getattr(functional, name)(y, *settings)
    if passed.get("mask"):
        mask: Any = given["mask"]
        y = torch.where(with_channel_axis(mask, y), y, 0)
    graph.output(y.node)
    return graph


def _check_is_none(tracer: fx.proxy.TracerBase, value: fx.Proxy, name: str) -> None:
    is_none = tracer.create_proxy("call_function", operator.is_, (value, None), {})
    torch._assert(is_none, f"folded for {name}=None only")


def _module(norm: nn.Module, rest: fx.Graph, contiguous: bool) -> nn.Module:
    graph, values = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in rest.nodes:
        if node.name == GAP and not contiguous:
            values[node] = values[node.all_input_nodes[0]]
        else:
            values[node] = graph.node_copy(node, values.__getitem__)

    nodes = list(graph.nodes)
    is_chain = all(b.args == (a,) and not b.kwargs for a, b in pairwise(nodes))
    steps = [(node.op, node.target) for node in nodes[1:-1]]
    if is_chain and steps == [("call_module", name) for name in vars(norm)[CHILDREN]]:
        return nn.Sequential() if steps else nn.Identity()
    return fx.GraphModule(norm, graph, f"Folded{type(norm).__name__}")


class _Argument(Proxy):
    """Stops the trace where a norm's own code tests the class of a value, which a proxy fails."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        caller = sys._getframe(1)  # `isinstance` asks for this attribute, and has no frame
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        is_framework = package in ("torch", "numbn", "abc", "copy", "dataclasses", "inspect")
        if not is_framework or caller.f_code is torch.is_tensor.__code__:
            raise FoldError("it tests the class of a value")
        return type(self)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, passed: Mapping[str, bool]) -> None:
        super().__init__()
        self._passed = passed

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Argument(node, self)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        forward, arguments = type(self.root).forward, dict[str, Any]()
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        for parameter in parameters:
            name = parameter.name
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise FoldError(f"what it does depends on {name!r}")
            default = () if parameter.default is parameter.empty else (parameter.default,)
            arguments[name] = self.create_proxy("placeholder", name, default, {})
        for parameter in parameters[1:]:
            if not self._passed.get(parameter.name, parameter.default is not None):
                _check_is_none(self, arguments[parameter.name], parameter.name)
                arguments[parameter.name] = None
        return lambda: forward(self.root, **arguments), []


def _trace(norm: nn.Module, passed: Mapping[str, bool]) -> fx.Graph:
    if "forward" in vars(norm):
        raise FoldError("its forward has been replaced")
    skip_input_checks(norm)
    before = _private.tree_leaves(vars(norm))
    try:
        graph = _Tracer(passed).trace(norm)
    except Exception as error:  # it comes from the user's code
        raise FoldError(f"its forward cannot be traced ({gist(error)})") from error
    if list(map(id, before)) != list(map(id, _private.tree_leaves(vars(norm)))):
        raise FoldError("its forward keeps values, or makes tensors of its own")
    return graph


def _is_plain(found: Normalization, norm: nn.Module) -> bool:
    """Tell whether the steps are one batch norm, or chained arithmetic that nothing else sees."""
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
    """Return the input ranks for which the steps equal PyTorch's norm, on random values."""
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
        gap = graph.create_node("call_method", "contiguous", (found.input,), name=GAP)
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
