"""From one run of a model to a graph of the functions that it called.

The model runs on real tensors, so its code may branch on anything. The graph is only read, and
never run. It holds no tensor but the model's own, so what is still alive afterwards is held by the
model.
"""

import gc
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._folding.algebra import FoldError
from .modules import copied, function_of, is_norm, same_random_numbers, tensors_of
from .remains import own_forward
from .running import Run, Seen, Trace, tensors_in


class NormCall(NamedTuple):
    absent: frozenset[str]  # the arguments that were None
    nodes: list[fx.Node]  # which its own forward made


@dataclass(frozen=True)
class Watch(Trace):
    inputs: set[fx.Node] = field(default_factory=set)  # the example's tensors
    attributes: dict[str, fx.Node] = field(default_factory=dict)  # those that were read
    norm_calls: dict[str, list[NormCall]] = field(default_factory=dict)
    escaped: set[str] = field(default_factory=set)  # attributes that were read from the original


def watch(original: nn.Module, model: nn.Module, args: Any, kwargs: Any, when: str) -> Watch:
    """Run `model`, a copy of `original` that is good for nothing else afterwards."""
    args, kwargs = copied((args, kwargs))
    watcher = _Watcher(original, model, tensors_in((args, kwargs)))
    with same_random_numbers(model), torch.compiler.set_stance("force_eager"):
        try:
            with watcher, _Beneath(watcher):
                result = model(*args, **kwargs)
        except Exception as error:  # it comes from the user's code
            raise FoldError(f"the model fails {when}: {error}") from error
    watcher.finish(result)
    return watcher.watch


class _Watcher(TorchFunctionMode):
    def __init__(self, original: nn.Module, model: nn.Module, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.watch = Watch(model, fx.Graph(), {}, {}, Run())
        self._is_inside_call = False
        self._nodes = WeakIdKeyDictionary()  # the node that last gave each tensor
        self._own, self._originals = _names(model), _names(original)
        self._scopes: list[tuple[str, bool, list[fx.Node]]] = [("", False, [])]
        self.watch.inputs.update(map(self._argument, inputs))
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True)
                module.register_forward_hook(self._leave, always_call=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_inside_call:
            return function(*args, **kwargs)
        self._is_inside_call = True
        try:
            tensors = tensors_in((args, kwargs))
            arguments = fx.node.map_aggregate((args, kwargs), self._argument)
            versions = _versions(tensors)
            result = function(*args, **kwargs)
            node = self._add(function, *arguments)
            # An operator counts its changes only after it has come back from here.
            if versions != _versions(tensors) or isinstance(function, torch._ops.OpOverload):
                self.watch.run.in_place.add(node)
            if isinstance(result, torch.Tensor):
                self._bind(result, node)
            else:
                for index, tensor in enumerate(tensors_in(result)):
                    self._bind(tensor, self._add(operator.getitem, (node, index), {}))
            return result
        finally:
            self._is_inside_call = False

    def finish(self, result: Any) -> None:
        outputs = tensors_in(result)
        self.watch.graph.output([self._argument(tensor) for tensor in outputs])
        given = {id(tensor) for output in outputs for tensor in (output, output._base)}

        def outliving() -> set[fx.Node]:
            held = (node for tensor, node in self._nodes.items() if id(tensor) not in given)
            return {node for node in held if node.op not in ("placeholder", "get_attr")}

        if outliving():
            gc.collect()  # garbage does not count, but to collect it takes a while
            self.watch.run.outliving.update(outliving())

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self._nodes:
            graph = self.watch.graph
            if name := self._own.get(value):
                node = self.watch.attributes[name] = graph.create_node("get_attr", name)
                self.watch.run.constants[node] = value
            else:
                node = graph.placeholder("input")
                if name := self._originals.get(value):
                    self.watch.escaped.add(name)
            self._bind(value, node)
        return self._nodes[value]

    def _add(self, function: Any, args: Any, kwargs: Any) -> fx.Node:
        name, op = getattr(function, "__name__", "call"), "call_function"
        if name == "__get__":
            name = getattr(function.__self__, "__name__", name)
            function, args = getattr, (*args, name)
        elif getattr(torch.Tensor, name, None) is function:
            function, op = name, "call_method"
        path, is_stock, nodes = self._scopes[-1]
        node = self.watch.graph.create_node(op, function, args, kwargs, f"{path}_{name}".strip("_"))
        nodes.append(node)
        self.watch.scopes[node] = path
        if not is_stock:
            self.watch.run.unsettled.add(node)
        return node

    def _bind(self, tensor: torch.Tensor, node: fx.Node) -> None:
        if node.op == "get_attr" or tensor not in self._own:  # `weight.float()` may be the weight
            self._nodes[tensor] = node
        if not tensor.is_nested:
            self.watch.run.tensors[node] = Seen.of(tensor)

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        nodes: list[fx.Node] = []
        self._scopes.append((path, bool(function_of(module)), nodes))
        if is_norm(module):
            absent = frozenset[str]() if function_of(module) else _absent(module, args, kwargs)
            self.watch.norm_calls.setdefault(path, []).append(NormCall(absent, nodes))

    def _leave(self, *_: Any) -> None:
        self._scopes.pop()


class _Beneath(TorchDispatchMode):
    """Shows the watcher the operators that no Python function called, as in TorchScript."""

    def __init__(self, watcher: _Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watcher.call(func, args, kwargs or {})


def _names(model: nn.Module) -> WeakIdKeyDictionary:
    names = WeakIdKeyDictionary()
    for name, tensor in tensors_of(model):
        names.setdefault(tensor, name)
    return names


def _versions(tensors: list[torch.Tensor]) -> list[object]:
    """A tensor made in inference mode counts no changes, and so is always taken to have changed."""
    return [object() if tensor.is_inference() else tensor._version for tensor in tensors]


def _absent(norm: nn.Module, args: Any, kwargs: Any) -> frozenset[str]:
    parameters = inspect.signature(own_forward(norm)).parameters
    given = dict(zip(parameters, (norm, *args), strict=False)) | kwargs
    return frozenset(name for name, p in parameters.items() if given.get(name, p.default) is None)
