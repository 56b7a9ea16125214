"""What a model's code does with its layers and norms, in every method and for every argument."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, partial, partialmethod
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import fx, nn

from ..._folding.algebra import FoldError
from .._source import syntax_tree
from .calls import LAYERS, call_of, is_layer, reads_shapes_only
from .code import ARGUMENTS, HOOKS, Function, Reader, Starred, choice, getter_of, is_library
from .modules import (
    ARRAYS,
    function_of,
    hooks_of,
    is_compiled,
    is_norm,
    key,
    pruned,
    tensors_of,
    why_sealed,
    without_numbn,
)
from .remains import GAP, Parts, dissect, may_change_answer

_CALLS_PER_MODULE = 100  # of Python functions, in one method. Real models make fewer than ten.


@dataclass
class Program:
    """One graph for all the methods of a model. Modules go by their first path."""

    model: nn.Module
    graph: fx.Graph
    layers: dict[str, list[fx.Node]] = field(default_factory=dict)  # the calls of each
    norms: dict[str, list[fx.Node]] = field(default_factory=dict)
    parts: dict[str, Parts] = field(default_factory=dict)  # each norm's forward, cut in two
    obstacles: dict[str, str] = field(default_factory=dict)  # why a module cannot be changed
    methods: dict[fx.Node, str] = field(default_factory=dict)  # which method makes each node
    results: dict[fx.Node, str] = field(default_factory=dict)  # which method returns each node

    def __post_init__(self) -> None:
        self.modules = dict(self.model.named_modules())


def read_program(model: nn.Module, *, only_forward: bool = False) -> Program:
    """Read the code of `model`. The result refers to a copy, which shares the model's memory."""
    plain = without_numbn(model)
    changed: dict[Any, Any] = {}
    # The reader takes attributes for constants. If the code turns out to assign one, read again.
    for _ in range(10):
        reader = _ModelReader(plain, model)
        reader.changed.update(changed)
        try:
            reader.read_methods(only_forward=only_forward)
        except RecursionError:
            raise FoldError("the model's code is nested too deeply to be read") from None
        if not (mistaken := reader.changed.keys() & reader.consulted.keys() - changed.keys()):
            break
        changed |= {place: reader.changed[place] for place in mistaken}
    else:
        raise FoldError("the model's code changes too many of its own settings to be read")
    program = reader.program
    _drop_unused(program.graph)
    _find_calls(program)
    _check_tensors(program)
    return program


class _ModelReader(Reader):
    def __init__(self, model: nn.Module, original: nn.Module) -> None:
        super().__init__()
        self.program = Program(model, self.graph, obstacles=_seals(model))
        self._paths = {id(module): path for path, module in model.named_modules()}
        # A closure or a global variable still refers to a module of the original.
        self._twins = dict(zip(map(id, original.modules()), model.modules(), strict=True))
        tensors = [*tensors_of(model), *tensors_of(original)]
        self._names = {id(tensor): name for name, tensor in reversed(tensors)}
        self._passed: dict[str, dict[str, bool]] = {}  # the arguments of each norm's first call
        self._objections: dict[str, str] = {}  # the obstacles found in the current method
        self._switches: dict[Any, Any] = {}  # the settings that it sets, in the form of `changed`
        self._method, self._is_lost = "", False
        self._called: set[int] = set()  # the ids of the modules that some method calls
        self._recorded = _recorded_by_transformers(model)

    def read_methods(self, *, only_forward: bool) -> None:
        self._read_method("forward", self.program.model)
        methods = [] if only_forward else list(_methods(self.program.modules))
        # A private method counts where a public one calls it, or else by itself.
        for name, method in sorted(methods, key=lambda each: _is_private(each[0])):
            tree = syntax_tree(getattr(method, "__func__", method))
            if not _is_private(name) or tree not in self.entered:
                self._read_method(name, method)
        if not only_forward:
            for path, module in _entry_modules(self.program.model, self._called):
                self._read_method(path, module)
        for (identity, attribute), (module, _) in self.changed.items():
            if attribute and identity in self._paths and _is_elementary(module):
                reason = f"the model's code changes its {attribute}"
                self.program.obstacles.setdefault(self._paths[identity], reason)

    def _read_method(self, name: str, method: Any) -> None:
        """Add a method to the graph, unless it only sets up, inspects or edits the model.

        Of such a method only the switches count: the settings that it sets, and the hooks it adds.
        """
        start, changed = self.use("start"), dict(self.changed)
        self._method, self._objections, self._switches, self._is_lost = name, {}, {}, False
        self.calls_left = _CALLS_PER_MODULE * (len(self._paths) + 50)
        result = self.call(method, [ARGUMENTS], {})
        self.call_given([result], only=Function)  # the caller may call a function that it gets
        self.program.results[end := self.use(name, result)] = name
        nodes = [start]
        while nodes[-1] is not end:
            nodes.append(nodes[-1].next)
        if name == "forward" or self._is_lost or _computes(nodes):
            self.program.methods |= dict.fromkeys(nodes, name)
            self.program.obstacles = self._objections | self.program.obstacles
        else:
            self.changed = changed if _is_private(name) else self._switches | changed
            for node in reversed(nodes):
                self.graph.erase_node(node)

    def store(self, owner: Any, name: str | None, *values: Any) -> None:
        super().store(owner, name, *values)
        for each in self.held(owner):
            is_table = name is None and type(each) in (dict, list, set) and not self.contents(each)
            if is_table or _is_switch(each, name):
                self._switches[id(each), name] = each, []

    def admit(self, value: Any) -> Any:
        return super().admit(self._twins.get(id(value), value))

    def tensor(self, tensor: torch.Tensor) -> fx.Node:
        name = self._names.get(id(tensor))
        return self.vague() if name is None else self.node("get_attr", name)

    def attribute(self, owner: Any, name: str) -> Any:
        """Give a node for a model's tensor, and for a missing bias, which a layer may gain."""
        value, path = super().attribute(owner, name), self._paths.get(id(owner))
        if name == "training" and value is True:  # a call of `eval()` may still come
            return self.vague()
        is_tensor = isinstance(value, torch.Tensor) and (
            id(value) in self._names or (path is not None and name in pruned(owner))
        )
        if path is None or not (
            is_tensor or (value is None and name == "bias" and _has_matrix(owner))
        ):
            return value
        node = self.node("get_attr", key(path, name))
        node.meta["is_none"] = value is None  # only the nodes of attributes have this
        return node

    def are_same(self, left: Any, right: Any) -> Any:
        node, other = (left, right) if isinstance(left, fx.Node) else (right, left)
        if isinstance(node, fx.Node) and other is None:
            if node.meta.get("is_none"):
                self.use("a test for None", node)
                return True
            if node.op == "get_attr" or call_of(node, self.program.model):
                return False
        return super().are_same(left, right)

    def ask(self, owner: Any, question: str, *classes: Any) -> None:
        path = self._paths.get(id(owner))
        # Another method that does this trains or edits the model, which no fold is meant for.
        if self._method == "forward" and question in ("train", "load_state_dict"):
            self.lose_track(owner, f"a call of {question}() in forward()")
        if question == "train" and path is not None and not any(map(is_norm, owner.modules())):
            for module in owner.modules():  # as Monte Carlo dropout does
                self.change(module, "training")
        if path is not None and is_norm(owner) and may_change_answer(owner, question, *classes):
            self._objections.setdefault(path, f"the model's code asks for its {question}")

    def lose_track(self, values: Any, reason: str, *, surely: bool = True) -> None:
        for each in self.contents(values):
            if isinstance(module := getattr(each, "__self__", each), nn.Module):
                self._is_lost |= surely
                for inner in self._twins.get(id(module), module).modules():
                    if (path := self._paths.get(id(inner))) is not None:
                        self._objections.setdefault(path, f"it is within reach of {reason}")

    def call_module(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        module = self._twins.get(id(module), module)
        self._called.add(id(module))
        if is_compiled(module):
            self.lose_track(module, "compiled code")
            return self.use("compiled", args, kwargs)
        may_gain_hooks = self.consult(module, HOOKS, None) is not None or self._is_recorded(module)
        if not (hooks := hooks_of(module)) and not may_gain_hooks:
            return self._forward(module, args, kwargs)
        # A hook may look at the arguments and at the result, and may replace either.
        given = self.vague(self.use("hook", args, kwargs), self.bag(args, kwargs), name="hook")
        result = self._forward(
            module, [self.vague(a, given) if isinstance(a, fx.Node) else a for a in args], kwargs
        )
        results = [self.call(hook, [module, Starred(given)], {}) for hook in hooks]
        is_leaf = isinstance(result, fx.Node) and result.op == "call_module"
        if is_leaf and result.target in self.program.obstacles:
            return result  # nothing folds into it, and it has the better reason
        return self.vague(self.use("hook", result), *results, self.bag(result), name="hook")

    def _is_recorded(self, module: nn.Module) -> bool:
        """Transformers adds hooks to these modules when a call asks for the hidden states."""
        path = self._paths.get(id(module), "")
        return any(
            isinstance(module, kind) if isinstance(kind, type) else f".{path}".endswith(kind)
            for kind in self._recorded
        )

    def _forward(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        path = self._paths.get(id(module))
        if path is not None and is_norm(module) and path not in self.program.obstacles:
            try:
                return self._call_norm(path, module, args, kwargs)
            except FoldError as refusal:
                self._objections.setdefault(path, str(refusal))
        is_leaf = function_of(module) or (
            is_library(type(module)) and is_library(module.forward) and not [*module.children()]
        )
        if not is_leaf or isinstance(module, nn.Sequential | fx.GraphModule):
            return self.call(module.forward, args, kwargs)
        if path is None:
            return self.use(type(module).__name__, args, kwargs)
        node = self.node("call_module", path, args, kwargs, path or "model")
        if not function_of(module):  # such a module reads its own tensors, which may be tied
            self.use(node.name, [*module.parameters(), *module.buffers()] or ())
        return node

    def _call_norm(self, path: str, norm: nn.Module, args: list[Any], kwargs: Any) -> Any:
        """Record the normalization as one node, and whatever else the norm does as it is."""
        bound = _arguments_of(norm, args, kwargs)
        if any(
            value in self.optional for value in [*bound.values()][1:] if isinstance(value, fx.Node)
        ):
            raise FoldError("one of its arguments may or may not be None")
        passed = {name: value is not None for name, value in [*bound.items()][1:]}
        if path not in self._passed:
            self.program.parts[path], self._passed[path] = dissect(norm, passed), passed
        elif self._passed[path] != passed:
            raise FoldError("its calls differ in the arguments that they leave out")

        values: dict[fx.Node, Any] = {}
        for node in self.program.parts[path].rest.nodes:
            inputs, named = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.name == GAP:
                values[node] = self.node("call_module", path, inputs, name=path or "model")
            elif node.op == "placeholder":
                values[node] = bound.get(node.target, *inputs)
            elif node.op == "output":
                return inputs[0]
            elif node.op == "call_module":
                values[node] = self.call(norm.get_submodule(node.target), [*inputs], {**named})
            elif node.op == "get_attr":
                owner, _, name = node.target.rpartition(".")
                values[node] = self.admit(self.attribute(norm.get_submodule(owner), name))
            else:
                values[node] = self.node(node.op, node.target, inputs, named)
        raise AssertionError("a graph ends with its output")


def _arguments_of(norm: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name the arguments of a norm's call. A stock norm may be converted, and so take three."""
    forward = (lambda input, residual=None, mask=None: 0) if function_of(norm) else norm.forward
    if any(isinstance(each, Starred) for each in args):
        raise FoldError("the arguments of its call are not known")
    try:
        return inspect.signature(forward).bind(*args, **kwargs).arguments
    except TypeError:
        raise FoldError("one of its calls does not fit its forward") from None


def _methods(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    """Yield each method or property that may be used from outside, other than a `forward`."""
    for path, module in modules.items():
        if is_norm(module) or is_compiled(module):
            continue
        for name, member in _own_members(module).items():
            if name == "forward" or name.startswith("__"):
                continue
            if isinstance(member, property | cached_property):
                for function in filter(None, (getter_of(member), getattr(member, "fset", None))):
                    yield key(path, name), MethodType(function, module)
            elif isinstance(member, partialmethod) or callable(member):
                method = getattr(module, name)
                is_closure = isinstance(method, FunctionType) and name in vars(module)
                is_bound = isinstance(getattr(method, "__self__", None), nn.Module)
                if is_closure or is_bound or isinstance(method, partial):
                    yield key(path, name), method


def _entry_modules(model: nn.Module, called: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yield the submodules that a caller from outside may use in a way that the model does not.

    One kind has norms and a flag, such as `return_features=False`. The other is never `called`, but
    shares a layer with the rest of the model.
    """
    holders = Counter(id(child) for module in model.modules() for child in module.children())
    for path, module in model.named_modules():
        _, *inner = module.modules()
        if not path or is_norm(module) or is_compiled(module):
            continue
        if getattr(module.forward, "__func__", None) is nn.Module.forward:
            continue
        is_sharing = id(module) not in called and any(holders[id(each)] > 1 for each in inner)
        if is_sharing or (any(map(is_norm, inner)) and _has_flag(module)):
            yield path, module


def _has_flag(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters.values()
    return any(isinstance(parameter.default, bool) for parameter in parameters)


def _is_switch(owner: Any, name: str | None) -> bool:
    """Tell whether an attribute is a plain setting, which a setter may give any other value."""
    if name == HOOKS:
        return True
    # Checkpointing changes what is kept for the backward pass, and no result.
    if name in (None, "training", "grad_checkpointing", "gradient_checkpointing"):
        return False
    if isinstance(owner, nn.Module) and _is_elementary(owner):
        return False
    value = owner.get(name) if type(owner) is dict else getattr(owner, str(name), None)
    return value is None or isinstance(value, int | float | str | Enum | tuple | list | set)


def _own_members(module: nn.Module) -> dict[str, Any]:
    """Return the attributes of a module, and those of its classes that have entry points."""
    bases = list(filter(_has_entry_points, type(module).__mro__))
    return {name: each for owner in (*bases[::-1], module) for name, each in vars(owner).items()}


def _is_private(name: str) -> bool:
    return name.rpartition(".")[2].startswith("_")


def _has_entry_points(kind: type) -> bool:
    """Tell whether a caller from outside may compute with the methods of this class.

    The base classes of Hugging Face only save, load and set up a model, or call `forward`. The
    methods of DenseNet's layers have public names, but are steps of their `forward`.
    """
    package, _, rest = kind.__module__.partition(".")
    if package in ("torchvision", "timm") and kind.__name__.endswith("DenseLayer"):
        return False
    is_base = package in ("transformers", "huggingface_hub") and not rest.startswith("models.")
    return not is_base and not is_library(kind)


def _recorded_by_transformers(model: nn.Module) -> set[type | str]:
    """Return the classes, or the ends of the paths, of the modules that give hidden states."""
    tables = [getattr(module, "_can_record_outputs", None) or {} for module in model.modules()]
    entries = [entry for table in tables for entry in table.values()]
    specs = [spec for entry in entries for spec in (entry if isinstance(entry, list) else [entry])]
    fields = ("target_class", "class_name")
    kinds = (getattr(spec, name, spec) for spec in specs for name in fields)
    return {kind for kind in kinds if isinstance(kind, type | str)}


def _computes(nodes: list[fx.Node]) -> bool:
    """Tell whether a method calls a module, or applies a model's tensor to its own arguments."""
    stored: set[fx.Node] = set()  # what is made from the model's tensors
    given: set[fx.Node] = set()  # what is made from the method's arguments alone
    for node in nodes:
        if node.op == "call_module" or is_layer(node):
            return True
        sources = [] if reads_shapes_only(node) else node.all_input_nodes
        has_stored, has_given = (not group.isdisjoint(sources) for group in (stored, given))
        if node.op == "get_attr" or has_stored:
            stored.add(node)
            name = node.meta.get("callee") or str(getattr(node.target, "__name__", node.target))
            is_edit = sources and sources[0] in stored and name.endswith("_") and name[0] != "_"
            if has_given and not is_edit and name not in ("choice", "unknown"):
                return True
        elif node.op == "placeholder" or has_given:
            given.add(node)
    return False


def _is_elementary(module: nn.Module) -> bool:
    """Tell whether the rules look at the attributes of `module`: a norm, layer, pool and so on."""
    return is_norm(module) or _has_matrix(module) or function_of(module) is not None


def _has_matrix(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) >= 2


def _seals(model: nn.Module) -> dict[str, str]:
    """Return the modules that cannot be changed whatever the code does, each with the reason."""
    seals, compiled = {}, dict[str, str]()
    for path, module in model.named_modules():  # parents come first
        if path and (outer := compiled.get(path.rpartition(".")[0])):
            compiled[path] = seals[path] = outer
        elif reason := why_sealed(module):
            seals[path] = f"it {reason}"
            if is_compiled(module):
                compiled[path] = f"it is inside {path!r}, which {reason}"
    return seals


def _drop_unused(graph: fx.Graph) -> None:
    """Remove the lookups and choices that nothing reads: they would count as uses of a value."""
    for node in reversed(graph.nodes):
        if not node.users and (node.op in ("get_attr", "placeholder") or node.target is choice):
            graph.erase_node(node)


def _find_calls(program: Program) -> None:
    for node in program.graph.nodes:
        call = call_of(node, program.model)
        if node.op == "call_module" and is_norm(program.modules[node.target]):
            if node.target in program.parts:
                program.norms.setdefault(node.target, []).append(node)
        elif call is not None and call.function in LAYERS:
            path = _owner(call.arguments) if call.module is None else node.target
            if path is not None:
                program.layers.setdefault(path, []).append(node)


def _owner(arguments: dict[str, Any]) -> str | None:
    """Return the path of the module whose own weight and bias are these arguments, if any."""
    weight, bias = (arguments.get(name) for name in ("weight", "bias"))
    if not all(isinstance(each, fx.Node) and "is_none" in each.meta for each in (weight, bias)):
        return None
    path, _, name = weight.target.rpartition(".")  # type: ignore[union-attr]
    return path if name == "weight" and bias.target == key(path, "bias") else None  # type: ignore[union-attr]


def _check_tensors(program: Program) -> None:
    """Rule out each layer and norm whose tensors are tied, unsaved, or read by other code."""
    calls = program.layers | program.norms
    ties = defaultdict(list)
    for name, tensor in tensors_of(program.model):
        if name.rpartition(".")[0] in program.modules:  # a module's second name makes no tie
            is_plain = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
            ties[(is_plain and tensor.data_ptr()) or id(tensor)].append(name)
    for group in (group for group in ties.values() if len(group) > 1):
        for index, full_name in enumerate(group):
            path, _, name = full_name.rpartition(".")
            if path in calls:
                program.obstacles.setdefault(path, f"its {name} is tied to {group[index - 1]!r}")

    for path in calls:  # a stock model that loads the folded state would keep its own
        module = program.modules[path]
        saved = {name.removesuffix("_orig") for name in module.state_dict()}
        for name in ARRAYS:
            if getattr(module, name, None) is not None and name not in saved:
                program.obstacles.setdefault(path, f"its {name} is not in the state dict")

    allowed = {path: set(nodes) for path, nodes in calls.items()}
    for node in program.graph.find_nodes(op="get_attr"):
        path, _, name = node.target.rpartition(".")
        is_changed = name.removesuffix("_orig") in ARRAYS
        if is_changed and path in calls and (user := _reader(node, allowed[path].__contains__)):
            where = f"by {user.name!r} in {program.methods[user]}()"
            program.obstacles.setdefault(path, f"its {name} is also read {where}")


def _reader(node: fx.Node, is_allowed: Callable[[fx.Node], bool]) -> fx.Node | None:
    """Find a node that reads the values of the tensor `node`, other than the allowed ones."""
    pending, seen = [node], set()
    while pending:
        for user in pending.pop().users:
            if user.target is choice:
                if user not in seen:
                    seen.add(user)
                    pending.append(user)
            elif not (reads_shapes_only(user) or is_allowed(user)):
                return user
    return None
