"""Which module each layer and norm of a watched run belongs to, and whether it can be changed.

A model's code stays as it is. So a layer takes a norm only through its module's weight and bias,
and a norm goes only if it is a module.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx, nn
from torch.nn import functional

from ..._folding.algebra import FoldError
from .calls import LAYERS, call_of, reads_shapes_only
from .modules import is_compiled, is_norm, why_sealed
from .remains import ARRAYS, STATE, Normalization, Parts, dissect
from .watching import Watch


class Sites:
    """Modules go by their first path in `model`, of which `watch` ran a copy."""

    def __init__(self, model: nn.Module, watch: Watch) -> None:
        self.modules = dict(model.named_modules())
        self.layers: dict[str, list[fx.Node]] = defaultdict(list)  # the calls of each
        self.norms: dict[str, list[fx.Node]] = {}
        self.parts: dict[str, Parts] = {}
        self.normalizing: dict[str, set[fx.Node]] = {}  # each norm's steps, as the run made them
        self.obstacles = _seals(self.modules)  # why these must stay as they are
        self._watch, self._ties = watch, _ties(model)

        for node in watch.graph.nodes:
            if (path := self._owner(node)) is not None:
                self.layers[path].append(node)
        for path in self.layers:
            self._examine(path, self._check_layer)
        for path in watch.norm_calls:
            self._examine(path, self._find_norm)
        self.owners = {n: path for path, calls in (self.layers | self.norms).items() for n in calls}
        for node, path in self.owners.items():
            watch.scopes[node] = path  # which names it in the report

    def unseen_norms(self) -> dict[str, str]:
        """Return the norms that are no node of the graph, each with the reason why it stays."""
        return {
            path: self.obstacles.get(path, "the example did not reach it")
            for path, module in self.modules.items()
            if is_norm(module) and path not in self.norms
        }

    def _examine(self, path: str, check: Callable[[str], None]) -> None:
        try:
            if path not in self.obstacles:
                check(path)
        except FoldError as refusal:
            self.obstacles[path] = str(refusal)

    def _owner(self, node: fx.Node) -> str | None:
        """Find the module whose weight and bias a layer uses, as they are."""
        call = call_of(node, self._watch.model)
        if call is None or call.function not in LAYERS:
            return None
        weight, bias = (call.arguments.get(name) for name in ("weight", "bias"))
        if not isinstance(weight, fx.Node) or weight.op != "get_attr":
            return None
        path, _, name = str(weight.target).rpartition(".")
        has_its_bias = bias is self._watch.attributes.get(key(path, "bias")) and (
            bias is not None or getattr(self.modules[path], "bias", False) is None
        )
        return path if name == "weight" and has_its_bias else None

    def _check_layer(self, path: str) -> None:
        calls = set(self.layers[path])
        for name in ("weight", "bias"):
            self._check_own(path, name, lambda user: user in calls or reads_shapes_only(user))

    def _find_norm(self, path: str) -> None:
        calls, attributes = self._watch.norm_calls[path], self._watch.attributes
        inside = {node for call in calls for node in call.nodes}
        for name in STATE:
            self._check_own(path, name, inside.__contains__)
        if self.modules[path].training:
            raise FoldError("it is in training mode, until you call model.eval()")
        arrays = [attributes.get(key(path, name)) for name in ARRAYS]
        if getattr(self.modules[path], "running_var", None) is None:
            raise FoldError("it has no running statistics, and so uses those of each batch")
        if len({call.absent for call in calls}) > 1:
            raise FoldError("its calls differ in the arguments that they leave out")
        parts = dissect(self.modules[path], calls[0].absent)
        found = [Normalization.among(call.nodes, filter(None, arrays)) for call in calls]
        if not all(self._is_batch_norm(each, arrays, parts) for each in found):
            raise FoldError("on this input it is no plain batch norm")

        self.parts[path] = parts
        self.normalizing[path] = {step for each in found for step in each.steps}
        self.norms[path] = [self._as_one_call(each, arrays, parts.eps) for each in found]

    def _is_batch_norm(self, found: Normalization, arrays: list[Any], parts: Parts) -> bool:
        if not found.steps:
            return False
        call = call_of(found.steps[0], self._watch.model)
        if call and call.function == "batch_norm":
            given = [call.arguments.get(name) for name in ARRAYS]
            return len(found.steps) == 1 and given == arrays
        # Arithmetic could also broadcast its input, or widen its type.
        x, y = (self._watch.run.tensors.get(node) for node in (found.input, found.steps[-1]))
        return bool(
            x and y and (x.shape, x.dtype) == (y.shape, y.dtype) and len(x.shape) in parts.ranks
        )

    def _as_one_call(self, found: Normalization, arrays: list[Any], eps: float) -> fx.Node:
        """Put `F.batch_norm` in place of the steps, so that a frozen norm folds whole or stays."""
        *others, last = found.steps
        if last.target is functional.batch_norm:
            return last
        last.args, last.kwargs = (found.input, *arrays), {"eps": eps}
        last.op, last.target = "call_function", functional.batch_norm
        for step in reversed(others):
            self._watch.graph.erase_node(step)
            del self._watch.run.tensors[step]
        return last

    def _check_own(self, path: str, name: str, may_use: Callable[[fx.Node], bool]) -> None:
        """The guard on a tensor that a fold changes or drops: nothing else may see it."""
        tensor = key(path, name)
        if tensor in self._ties:
            raise FoldError(f"its {name} is tied to {self._ties[tensor]!r}")
        if tensor in self._watch.escaped:
            raise FoldError(f"its {name} is also read through a closure or a global variable")
        node = self._watch.attributes.get(tensor)
        for user in node.users if node else ():
            if not may_use(user):
                raise FoldError(f"its {name} is also read by {user.name!r}")


def key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _seals(modules: dict[str, nn.Module]) -> dict[str, str]:
    """What a hook around a module does is watched, but what is compiled is not entered."""
    seals, compiled = {}, dict[str, str]()
    for path, module in modules.items():  # parents come first
        if path and (outer := compiled.get(path.rpartition(".")[0])):
            compiled[path] = seals[path] = outer
        elif reason := why_sealed(module):
            seals[path] = f"it {reason}"
            if is_compiled(module):
                compiled[path] = f"it is inside {path!r}, which {reason}"
    return seals


def _ties(model: nn.Module) -> dict[str, str]:
    """Return another name for each tensor that has several, not counting a module's own aliases."""
    names = defaultdict(list)
    for path, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                names[id(tensor)].append(key(path, name))
    tied = (group for group in names.values() if len(group) > 1)
    return {name: group[index - 1] for group in tied for index, name in enumerate(group)}
