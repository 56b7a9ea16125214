"""From a folded model to a `torch.fx.GraphModule` that is checked against it.

Tracing runs the user's code on proxies, and running the graph may update buffers. So each happens
to a copy of its own, and the graph is given a copy that has never run.
"""

import inspect
import operator
import pickle
import random
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from ..._folding.algebra import FoldError
from .. import _private
from .modules import (
    copied,
    function_of,
    is_folded,
    is_norm,
    pruned,
    same_random_numbers,
    why_sealed,
)

# Augmented assignment changes a tensor in place, and makes a new number. torch.fx would record
# both as the latter, and lose the change that other names for the tensor see.
_ASSIGNMENTS = {
    operator.iadd: ("add_", operator.add),
    operator.isub: ("sub_", operator.sub),
    operator.imul: ("mul_", operator.mul),
    operator.itruediv: ("div_", operator.truediv),
}
_RESERVED = {"graph", "code", "meta"}  # attributes of a GraphModule
_ADVICE = (
    "These need no trace: `numbn.torch.fold_in_place`, and for a weights file, `numbn.torch.plan` "
    "with `numbn fold` and `numbn.torch.load_folded`"
)


def check_traceable(model: nn.Module) -> None:
    if reason := why_sealed(model):
        raise FoldError(f"the model cannot be traced, as it {reason}")
    if taken := _RESERVED & _private.registered_names(model):
        raise FoldError(
            f"the model cannot be traced, as torch.fx needs the name {min(taken)!r} for itself: "
            "fold nn.Sequential(model), or rename that attribute"
        )


def trace(model: nn.Module, inputs: tuple[Any, ...]) -> fx.GraphModule:
    fresh, tracer = copied(model), _Tracer(inputs)
    with same_random_numbers(model):
        # What the trace draws is not given back, so that a draw frozen into it shows below.
        with _refusing("torch.fx stops"):
            graph = tracer.trace(copied(model))
        constants = vars(tracer.root).keys() - vars(fresh).keys()
        for node in graph.find_nodes(op="get_attr"):
            if node.target in constants:
                setattr(fresh, node.target, getattr(tracer.root, node.target))

        reference = copied(model)
        runner = _Runner(copied(fresh), graph=graph)
        made = {name: copied(getattr(fresh, name)) for name in constants & vars(fresh).keys()}
        _checked_run(reference, runner, inputs)
        if not _agree({name: getattr(runner.module, name) for name in made}, made):
            raise _untraceable("it changes in place a tensor that it makes without an input")
        # Calls on other values show what the first cannot: state that the model carries from call
        # to call, a value left over from the user's own run, and a step that the example makes
        # neutral, as a mask of ones does.
        before = _python_state(reference)
        for change in (_other_floats, _other_integers):
            with suppress(_ModelError):
                _checked_run(reference, runner, _private.tree_map_only(object, change, inputs))
        if _python_state(reference) != before:
            raise _untraceable(
                "it counts its calls, fills a list, or draws Python's or NumPy's random numbers"
            )

    for node in graph.nodes:
        if node.op == "call_function" and node.target in _ASSIGNMENTS:
            method, function = _ASSIGNMENTS[node.target]
            in_place = node.args[0] in runner.tensors
            node.op, node.target = ("call_method", method) if in_place else (node.op, function)
        node.type = None  # an annotation would have to be importable
    plain = fx.Graph()  # a pickle would name the class of the tracer that made `graph`
    plain.output(plain.graph_copy(graph, {}))
    traced = fx.GraphModule(fresh, plain, f"Folded{type(model).__name__}")
    for path, module in traced.named_modules():
        module.training = model.get_submodule(path).training
    return traced


class _Runner(fx.Interpreter):
    """Runs a graph, and notes which of its nodes give tensors."""

    def __init__(self, module: nn.Module, graph: fx.Graph) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False
        self.tensors: set[fx.Node] = set()

    def run_node(self, n: fx.Node) -> Any:
        if isinstance(result := super().run_node(n), torch.Tensor):
            self.tensors.add(n)
        return result


class _ModelError(FoldError):
    pass


def _checked_run(model: nn.Module, run: _Runner, inputs: tuple[Any, ...]) -> None:
    with same_random_numbers(model):
        try:
            expected = model(*copied(inputs))
        except Exception as error:
            raise _ModelError(f"the model fails on the example inputs: {error}") from error
    with _refusing("its trace fails"):
        found = run.run(*copied(inputs))
    if not _agree(found, expected):
        raise _untraceable(
            "its trace computes something else. A trace misses isinstance tests on tensors, "
            "autocast blocks, attributes that forward assigns, values that hooks hand on, and "
            "random numbers drawn without an input"
        )


def _agree(found: Any, expected: Any) -> bool:
    """Compare the tensors of two outputs, as closely as two runs of one model agree."""
    try:
        torch.testing.assert_close(_tensors_in(found), _tensors_in(expected), equal_nan=True)
    except AssertionError:
        return False
    return True


def _tensors_in(structure: Any) -> list[torch.Tensor]:
    tensors = []
    for leaf in _private.tree_leaves(structure):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif isinstance(leaf, dict):  # a subclass
            tensors += _tensors_in(list(leaf.values()))
        elif is_dataclass(leaf):
            tensors += _tensors_in([getattr(leaf, field.name) for field in fields(leaf)])
    return tensors


def _check_ranks(proxy: Any, example: Any, name: str) -> None:
    """Record a check that each tensor in an argument has the rank that it has in the example."""
    if isinstance(example, torch.Tensor):
        rank = example.dim()
        torch._assert(proxy.dim() == rank, f"folded for {name} with {rank} dimensions only")
    elif isinstance(example, Mapping | list | tuple):
        for index, item in example.items() if isinstance(example, Mapping) else enumerate(example):
            if _tensors_in(item):
                _check_ranks(proxy[index], item, f"{name}[{index!r}]")
    elif is_dataclass(example):
        for field in fields(example):
            item = getattr(example, field.name)
            _check_ranks(getattr(proxy, field.name), item, f"{name}.{field.name}")


def _other_floats(x: Any) -> Any:
    is_float = x.is_floating_point() if isinstance(x, torch.Tensor) else isinstance(x, float)
    return x / 2 + 0.25 if is_float else x


def _other_integers(x: Any) -> Any:
    """Change a Python integer, or every second value of a mask or of a tensor of integers."""
    if not isinstance(x, torch.Tensor) or x.is_floating_point() or x.layout != torch.strided:
        return x + 1 if type(x) is int else x
    values = x.flatten().clone()
    values[::2] = ~values[::2] if x.dtype == torch.bool else 0  # zero is always a valid index
    return values.view(x.shape)


def _python_state(model: nn.Module) -> list[Any]:
    """Return what a trace takes for constant, though a later call of `model` may branch on it."""
    values = [value for module in model.modules() for value in vars(module).values()]
    return [
        [value for value in values if isinstance(value, int)],
        [len(value) for value in values if isinstance(value, list | deque)],
        random.getstate(),
        pickle.dumps(np.random.get_state()),  # noqa: NPY002
    ]


def skip_input_checks(model: nn.Module) -> None:
    """Let a subclass of a norm call `super().forward` on a proxy, which has no sizes."""
    for module in model.modules():
        if isinstance(module, _private.BatchNorm):
            for check in ("_check_input_dim", "_check_non_zero_input_channels"):
                vars(module)[check] = lambda x: None


class Proxy(fx.Proxy):
    def _assign(self, function: Callable[..., Any], other: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    def __iadd__(self, other: Any) -> Any:
        return self._assign(operator.iadd, other)

    def __isub__(self, other: Any) -> Any:
        return self._assign(operator.isub, other)

    def __imul__(self, other: Any) -> Any:
        return self._assign(operator.imul, other)

    def __itruediv__(self, other: Any) -> Any:
        return self._assign(operator.itruediv, other)


class _Tracer(fx.Tracer):
    """Enters every submodule that it can, and records a call to each of the others."""

    proxy_buffer_attributes = True

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self._inputs = inputs

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """Trace the call that the example makes, with the other arguments at their defaults."""
        parameters = inspect.signature(self.root.forward).parameters.values()
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL][: len(self._inputs)]
        names += [f"input_{index}" for index in range(len(names), len(self._inputs))]
        arguments: list[Any] = [self.create_proxy("placeholder", name, (), {}) for name in names]
        for index, (name, value) in enumerate(zip(names, self._inputs, strict=True)):
            _check_ranks(arguments[index], value, name)
            if value is None or isinstance(value, bool | str):  # these choose a branch
                torch._assert(arguments[index] == value, f"folded for {name}={value!r} only")
                arguments[index] = value
        return self.root.forward, arguments

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        """Record how a container is made, where torch.fx would leave a plain dict or list."""
        if is_dataclass(type(a)):
            given = {field.name: getattr(a, field.name) for field in fields(a) if field.init}
            node = self.create_proxy("call_function", type(a), (), given).node
        elif isinstance(a, dict | list) and _is_made_from_its_items(a):
            node = self.create_proxy("call_function", type(a), (_plain(a),), {}).node
        else:
            return super().create_arg(a)
        node.meta["is_wrapped"] = True  # unpickling traces again, and must see one call
        return node

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        path = self.path_of_module(m)
        # A folded norm stays a module, so that the copy saves its neutral arrays.
        is_whole = why_sealed(m) or pruned(m) or is_norm(m) or is_folded(m) or function_of(m)
        if not (is_whole or self.is_leaf_module(m, path)):
            last = self._last_node()
            try:
                return m.forward(*args, **kwargs)
            except Exception:  # it comes from the user's code
                self._erase_after(last)
        return self.create_proxy("call_module", path, args, kwargs)

    def _last_node(self) -> fx.Node | None:
        return next(iter(reversed(self.graph.nodes)), None)

    def _erase_after(self, last: fx.Node | None) -> None:
        for node in reversed(self.graph.nodes):
            if node is last:
                break
            if node.op != "get_attr":  # torch.fx hands those out again
                self.graph.erase_node(node)


def _plain(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _is_made_from_its_items(container: Any) -> bool:
    if type(container) in (dict, list, immutable_dict, immutable_list):
        return False
    try:
        return len(type(container)(_plain(container))) == len(container)
    except Exception:  # the constructor is the user's
        return False


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it comes from the user's code
        raise _untraceable(f"{what}{_place(error)}: {gist(error)}") from error


def _untraceable(reason: str) -> FoldError:
    return FoldError(f"the model cannot be traced, as {reason}. {_ADVICE}")


def _place(error: Exception) -> str:
    """Locate the last line of the model's own code that ran."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "numbn", "contextlib"):
            return f" at line {line} of {frame.f_code.co_filename}"
    return ""


def gist(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
