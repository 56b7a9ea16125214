"""What an attribute, an item, an operator or a call gives, without running the model's code."""

import ast
import inspect
import itertools
import math
import operator
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import fx, nn

from ..._source import syntax_tree
from .expressions import UnreadableError
from .statements import Body
from .values import (
    ARGUMENTS,
    CONTAINERS,
    MODULE_DICTS,
    MODULE_LISTS,
    MUTABLE,
    Bag,
    Function,
    Starred,
    Values,
    pattern_of,
)

Args = list[Any]
Kwargs = dict[str, Any]

_STANDARD_LIBRARY = str(Path(inspect.__file__).parent)
# The name under which the reader records that code adds forward hooks to a module.
HOOKS = "forward hooks"
# These reach variables or attributes by names that are only text to the reader.
_REFLECTION = (
    *(eval, exec, locals, operator.attrgetter, operator.methodcaller),
    torch.func.functional_call,
)
# The functions of this package sort out a model's options and outputs, and call no module.
_BOOKKEEPING = "transformers.utils."
# These compute a number or a text, and call nothing that they are given.
_PURE = (
    *(abs, all, any, ascii, bool, callable, divmod, float, format, int, max, min, print, range),
    *(repr, round, slice, str, sum, super, issubclass, id, math.ceil, math.floor, math.sqrt),
)
_COMPARISONS = (operator.eq, operator.ne, operator.contains)
_QUERIES = {"children", "named_children", "modules", "named_modules", "get_submodule"}
_QUERIES |= {"keys", "values", "items", "get", "copy", "index", "count"}
_TENSOR_QUERIES = {"parameters", "named_parameters", "buffers", "named_buffers", "state_dict"}
_TENSOR_QUERIES |= {"get_parameter", "get_buffer"}


class Reader(Values):
    """Reads calls. A subclass says what calling a module does, and what its tensors are."""

    def __init__(self) -> None:
        super().__init__()
        self.entered: set[ast.AST] = set()  # the functions that have been read
        self.calls_left = 0  # past this, functions are not read, so that reading always ends
        self._depths: Counter[Any] = Counter()

    def call_module(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def lose_track(self, values: Any, reason: str, *, surely: bool = True) -> None:
        """Note that code which cannot be read may do anything with the modules in `values`."""
        raise NotImplementedError

    def ask(self, owner: Any, question: str, *classes: Any) -> None:
        """Note that the code asks for an attribute of `owner`, or whether it has these classes."""
        raise NotImplementedError

    def admit(self, value: Any) -> Any:
        """Return `value`, or a node if it is a tensor or a container that the code changes."""
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if isinstance(value, Bag) or (id(value), None) in self.changed:
            return self.vague(value)
        return value

    # Attributes and items

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, fx.Node):
            node = self.node("call_function", getattr, (owner, name), name=name)
            node.meta["unimported"] = owner.meta.get("unimported")
            found = [self._attribute_of_any(each, name) for each in self.held(owner)]
            return (
                self.vague(node, *found, name=name) if any(f is not None for f in found) else node
            )
        self.ask(owner, name)
        member = getattr(type(owner), name, None)
        if not is_library(getter := getter_of(member)):
            return self.call(getter, [owner], {})
        try:
            value = getattr(owner, name)
        except Exception:  # the path fails here, unless the code has set the attribute by then
            value = self.vague()
        return self.consult(vars(owner) if isinstance(owner, ModuleType) else owner, name, value)

    def _attribute_of_any(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Bag):
            parts = (self._attribute_of_any(each, name) for each in owner.objects)
            return self.vague(owner, *parts)
        if isinstance(owner, torch.Tensor | Function):
            return None
        has_it = hasattr(type(owner), name) or hasattr(owner, name)
        return self.attribute(owner, name) if has_it or (id(owner), name) in self.changed else None

    def store(self, owner: Any, name: str | None, *values: Any) -> None:
        self.call_given(values, only=Function)
        self.change(owner, name, *values)
        self.use("store", owner if isinstance(owner, fx.Node) else None)

    def item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, nn.Module) and not is_library(getattr(owner, "__getitem__", len)):
            return self.call(owner.__getitem__, [index], {})
        if isinstance(owner, fx.Node) and not self.held(owner):
            return self.node("call_function", operator.getitem, (owner, index))
        if isinstance(owner, fx.Node) or not self.is_fixed(index):
            if isinstance(index, slice):
                return self.collect(list, [Starred(self.element(owner, index))])
            if not self.is_fixed(index):
                return self.element(owner, index)
            return self.vague(
                self.vague(of=owner), *(self._any_item(o, index) for o in self.held(owner))
            )
        if isinstance(owner, (*CONTAINERS, *MODULE_LISTS, *MODULE_DICTS, str, range)):
            with suppress(LookupError, TypeError):
                return operator.getitem(owner, index)  # type: ignore[arg-type]
        return self.element(owner)

    def _any_item(self, owner: Any, index: Any) -> Any:
        is_known = self.is_fixed(index) and self.items(owner) is not None
        return self.item(owner, index) if is_known else self.element(owner)

    def collect(self, kind: type, items: Args) -> Any:
        """Return a tuple, list, set or dict of these items, or a node if they are not all known."""
        if not any(isinstance(item, Starred) for item in items):
            keys = [key for key, _ in items] if kind is dict else items if kind is set else []
            with suppress(TypeError):
                if self.is_fixed(keys):
                    return kind(items)
        given, items = items, [item.value if isinstance(item, Starred) else item for item in items]
        some = self.vague(*([part for pair in items for part in pair] if kind is dict else items))
        # Its length is unknown, as if the code had changed it.
        container = {None: some} if kind is dict else [some]
        self.changed[id(container), None] = container, []
        node = self.vague(container)
        if kind is tuple:  # `*args` passes its first items on as they came
            node.meta["items"] = given
        return node

    # Operators

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        first, last = operands[0], operands[-1]
        is_join = function in (operator.add, operator.iadd) and type(first) is type(last) is tuple
        is_key = function is operator.contains and isinstance(first, dict) and self.is_fixed(last)
        # Arithmetic on a module may change it, as `+=` does to a Sequential.
        is_safe = not isinstance(first, nn.Module) or function in _COMPARISONS
        if is_join or is_key or (is_safe and self.is_fixed(operands)):
            with suppress(Exception):  # the path fails here
                return function(*operands)
        node = self.node("call_function", function, operands)
        joined = [each for value in operands for each in self.held(value)]
        containers = [each for each in joined if isinstance(each, (*CONTAINERS, Bag))]
        lists = [list(each) for each in joined if isinstance(each, MODULE_LISTS)]
        # An index that was right for one operand may be wrong for the whole.
        parts = [self.element(each) for each in containers + lists]
        return self.vague(node, self.collect(list, [*map(Starred, parts)])) if parts else node

    def are_same(self, left: Any, right: Any) -> Any:
        if isinstance(left, fx.Node) or isinstance(right, fx.Node):
            return self.vague()
        return left is right

    # Calls

    def call(self, callee: Any, args: Args, kwargs: Kwargs) -> Any:
        """Read a call. `args` may have `Starred` items, which stand for keywords too."""
        if isinstance(callee, fx.Node):
            return self._call_any(callee, args, kwargs)
        if isinstance(callee, Function):
            return self._run(callee, args, kwargs)
        if (
            any(callee is each or type(callee) is each for each in _REFLECTION)
            or any(each is getattr for each in args)  # as in `reduce(getattr, names, self)`
            or (callee is vars and not args)
        ):
            raise UnreadableError("looks up variables or attributes by a text")
        if isinstance(callee, weakref.ref):
            return callee()
        if isinstance(callee, partial):
            return self.call(callee.func, [*callee.args, *args], callee.keywords | kwargs)
        if isinstance(callee, MethodType) and isinstance(callee.__self__, nn.Module):
            return self._call_method(callee.__func__, callee.__self__, args, kwargs)
        if isinstance(callee, MethodType | BuiltinMethodType):
            if isinstance(owner := callee.__self__, (*CONTAINERS, str)) and is_library(callee):
                return self._call_container(owner, callee.__name__, args, kwargs)
            if isinstance(callee, MethodType) and not is_library(_unwrapped(callee.__func__)):
                return self.call(callee.__func__, [owner, *args], kwargs)
            if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
                self.lose_track((args, kwargs), f"{owner.__name__}, which is not followed")
        if isinstance(callee, nn.Module):
            return self._call_method(type(callee).__call__, callee, args, kwargs)
        if isinstance(callee, FunctionType) and not is_library(callee):
            return self._read(callee, args, kwargs)
        if not isinstance(callee, type):
            if not is_library(wrapped := _unwrapped(callee)):
                # A decorator, such as `torch.no_grad`. It may fill in the arguments left out.
                return self.call(wrapped, [*args, Starred(self.vague(None))], kwargs)
            if not is_library(method := getattr(type(callee), "__call__", len)):  # noqa: B004
                return self.call(method, [callee, *args], kwargs)
        elif not is_library(callee):
            what = f"a {callee.__name__}, whose methods are not followed"
            self.lose_track((args, kwargs), what, surely=False)
        is_starred = any(isinstance(each, Starred) for each in args)
        result = NotImplemented if is_starred else self._call_builtin(callee, args, kwargs)
        if result is not NotImplemented:
            return result
        return self.call_unknown(callee, args, kwargs)

    def call_unknown(self, callee: Any, args: Args, kwargs: Kwargs) -> Any:
        """Record a call of a library's function, or of a tensor's method if `callee` is a name."""
        given = [*args, *kwargs.values()]
        op = "call_method" if isinstance(callee, str) else "call_function"
        name = callee if isinstance(callee, str) else getattr(callee, "__name__", "call")
        if op == "call_method" and (module := args[0].meta.get("unimported")):
            self.lose_track(given, f"{module}, which is not imported yet")
        if any(isinstance(each, Starred) for each in args) or not (
            op == "call_method" or callable(callee)
        ):
            node = self.use(name, given)
            node.meta["callee"] = name
        else:
            node = self.node(op, callee, args, kwargs, name)
        # A class only keeps what it is given. A function may apply that to the tensors it gets.
        is_keeper = isinstance(callee, type) and callee not in (map, filter, itertools.starmap)
        origin = str(getattr(callee, "__module__", ""))
        applies = self._nodes_in(given) and not is_keeper and not origin.startswith(_BOOKKEEPING)
        results = self.call_given(given, only=object if applies else Function)
        package = origin.partition(".")[0]
        if package == "torch" and not isinstance(callee, type) and self._nodes_in(given):
            return self.holding(node, results)  # it computes tensors
        for each in given if op == "call_function" and not isinstance(callee, type) else ():
            if isinstance(each, MUTABLE):  # as `random.shuffle` would
                self.change(each, None)
        return self.holding(node, [self.bag(*given, *results)])

    def call_given(self, values: Any, only: type) -> list[Any]:
        """Read a call of each function or module among `values`: unknown code may call them."""
        callees = [each for each in self.contents(values) if isinstance(each, only)]
        if not callees:
            return []
        tensors = Starred(self.vague(of=[v for v in values if not isinstance(v, Function)]))
        others = self.bag([each for each in self.contents(values) if not _is_function(each)])
        everything = Starred(self.vague(tensors.value, others))
        results = [
            self._call_each(each, [everything if _is_function(each) else tensors], {})
            for each in callees
        ]
        self.use("result", results)
        return results

    def _call_any(self, callee: fx.Node, args: Args, kwargs: Kwargs) -> Any:
        """Call a value that may be any of the objects that it holds, or something else."""
        results = [self._call_each(each, args, kwargs) for each in self.contents(callee)]
        if not results:
            return self.call_unknown("__call__", [callee, *args], kwargs)
        return self.vague(self.use("call", callee, args, kwargs), *results)

    def _call_each(self, callee: Any, args: Args, kwargs: Kwargs) -> Any:
        if isinstance(callee, nn.ModuleList | nn.ModuleDict):
            return self.vague(*(self._call_each(m, args, kwargs) for m in callee.children()))
        is_callable = isinstance(callee, Function) or callable(callee)
        return self.call(callee, args, kwargs) if is_callable else None

    def _call_method(self, function: Any, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        name = getattr(function, "__name__", "")
        if function is nn.Module.__call__ or (
            isinstance(module, fx.GraphModule) and "call" in name
        ):
            return self.call_module(module, args, kwargs)
        if not is_library(_unwrapped(function)):
            return self.call(function, [module, *args], kwargs)
        if name in _TENSOR_QUERIES:
            tensors = self.vague(*module.parameters(), *module.buffers())
            return self.collect(list, [Starred(tensors)])
        is_generic = any(hasattr(kind, name) for kind in (nn.Sequential, *MODULE_DICTS))
        if name == "forward" or not is_generic:
            return self._read(inspect.unwrap(function), [module, *args], kwargs)
        if name in _QUERIES or name in ("__getitem__", "__iter__", "__len__"):
            return self._query(module, name, args, kwargs)
        if name == "apply" and args:
            self.call(args[0], [self.vague(*module.modules())], {})
        elif name in ("register_forward_hook", "register_forward_pre_hook"):
            self.store(module, HOOKS, *args)
        elif name.startswith(("register_", "add_", "set_")) and args and isinstance(args[0], str):
            self.store(module, args[0], *args[1:])
        elif not hasattr(nn.Module, name):  # `append` and the like
            self.store(module, None, *args)
        return self.vague(module, of=(args, kwargs))

    def _call_container(self, owner: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
        if name in _QUERIES or not isinstance(owner, MUTABLE):
            return self._query(owner, name, args, kwargs)
        self.store(owner, None, args, kwargs)
        return self.vague(self.element(owner), *args)  # as from `pop`

    def _query(self, owner: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
        """Call a method of a container or a module that changes nothing."""
        is_settled = (id(owner), None) not in self.changed and self.is_fixed((args, kwargs))
        if is_settled and (name not in ("index", "count") or self.is_fixed(owner)):
            with suppress(Exception):  # the path fails here
                result = getattr(owner, name)(*args, **kwargs)
                is_view = name in ("keys", "values", "items") or hasattr(result, "__next__")
                return list(result) if is_view else result
        inside = owner.modules() if "module" in name else self.parts(owner)
        some = self.vague(*inside, *args, None, of=(owner, kwargs))
        if name in ("get", "get_submodule", "__getitem__"):
            return some
        is_pair = name == "items" or name.startswith("named")
        return self.collect(list, [Starred((self.vague(), some) if is_pair else some)])

    def _call_builtin(self, callee: Any, args: Args, kwargs: Kwargs) -> Any:
        name = callee.__name__ if getattr(callee, "__module__", "") == "builtins" else ""
        lists = [self.items(each) for each in args] if name else []
        match name, args:
            case ("getattr" | "hasattr", [owner, key, *default]):
                return self._look_up(owner, key, default, only_test=name == "hasattr")
            case ("setattr" | "delattr", [owner, key, *value]):
                for each, attribute in self._named(owner, key):
                    self.store(each, attribute, *value)
                return self.use(name, value)
            case ("isinstance" | "type", [value, *classes]) if len(classes) == (name != "type"):
                for each in self.held(value):
                    self.ask(each, "__class__", *classes)
                is_known = not isinstance(value, fx.Node | Function) and self.is_fixed(classes)
                return callee(*args) if is_known else self.vague()
            case ("vars", [value]):
                return self.attribute(value, "__dict__")
            case ("str" | "repr" | "ascii" | "format", [value, *_]):  # the text names its class
                for each in self.held(value):
                    self.ask(each, "__class__")
            case ("len", [value]):
                is_tensor = isinstance(value, fx.Node) and not self.held(value)
                size = self.node("call_method", "size", (value, 0)) if is_tensor else self.vague()
                return size if lists[0] is None else len(lists[0])
            case ("next", [iterator, *default]):
                return self.vague(self.element(iterator), *default)
            case ("list" | "tuple" | "dict", []):
                return callee(**kwargs)
            case ("list" | "tuple" | "reversed" | "zip" | "enumerate", _) if None not in (
                lists[: 1 if name == "enumerate" else None]
            ) and self.is_fixed((kwargs, args[1:] if name == "enumerate" else ())):
                with suppress(Exception):  # the path fails here
                    return callee(*args) if name == "tuple" else list(callee(*args, **kwargs))
        if name in ("list", "tuple", "reversed", "iter", "sorted", "set", "zip", "enumerate"):
            parts = [self.element(each) for each in args]
            item = {"zip": tuple(parts), "enumerate": (self.vague(), *parts[:1])}.get(name)
            return self.collect(list, [Starred(item or self.vague(*parts))])
        if any(callee is each for each in _PURE) and "key" not in kwargs:
            with suppress(Exception):  # the path fails here
                if self.is_fixed((args, kwargs)) and callee is not print:
                    return callee(*args, **kwargs)
            node = self.use(callee.__name__, args, kwargs)
            return self.holding(node, [self.bag(args)] if callee in (max, min, sum, super) else [])
        return NotImplemented

    def _named(self, owner: Any, key: Any) -> list[tuple[Any, str]]:
        """Return each object and attribute that `getattr(owner, key)` may refer to."""
        if isinstance(key, str):
            return [(owner, key)]
        pattern = pattern_of(key) or ".*"
        holders = [each for each in self.contents(owner) if hasattr(each, "__dict__")]
        return [(o, name) for o in holders for name in _names_in(o) if re.fullmatch(pattern, name)]

    def _look_up(self, owner: Any, key: Any, default: Args, *, only_test: bool) -> Any:
        if not isinstance(key, str):
            found = [] if only_test else [self.attribute(*pair) for pair in self._named(owner, key)]
            return self.vague(*found, *default, of=(owner, key))
        if isinstance(owner, fx.Node) or (id(owner), key) in self.changed:
            value = self.attribute(owner, key)
            return self.vague() if only_test else self.vague(value, *default)
        self.ask(owner, key)
        self.consult(owner, key, None)
        has_it = hasattr(type(owner), key) or hasattr(owner, key)
        if only_test:
            return has_it
        return self.attribute(owner, key) if has_it or not default else default[0]

    # Python functions

    def _read(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if (tree := syntax_tree(function)) is None:
            name = getattr(function, "__qualname__", "a function")
            cells = inspect.getclosurevars(function) if inspect.isfunction(function) else ({}, {})
            reached = [*cells[0].values(), *cells[1].values(), *args]
            return self._give_up(f"{name}, whose source cannot be found", reached, kwargs)
        code, enclosing = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                enclosing[name] = self.consult(cell, name, cell.cell_contents)
        names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        owner = ["", *code.co_qualname.split(".")][-2]
        known = Function(tree, function.__globals__, enclosing, defaults, owner)
        return self._run(known, args, kwargs)

    def _run(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Read a call of `function`. A recursion is read once more, for any arguments."""
        closed = [*function.enclosing.values()] if isinstance(function.enclosing, dict) else []
        key = function.tree, frozenset(map(_identity, self.contents(args, kwargs, closed)))
        if self._depths[key] == 2:
            return self.holding(self.use("recursion", args, kwargs), [self.bag(args, kwargs)])
        if self._depths[key] == 1:
            args = [a if isinstance(a, Starred) else self.vague(a) for a in args]
            kwargs = {name: self.vague(value) for name, value in kwargs.items()}
        self.entered.add(function.tree)
        self._depths[key] += 1
        try:
            self.calls_left -= 1
            if self.calls_left < 0:
                raise UnreadableError("comes after too many calls to be followed")
            return Body(self, function, self._bind(function, args, kwargs)).result()
        except UnreadableError as reason:
            name = getattr(function.tree, "name", "a lambda")
            return self._give_up(f"{name}, which {reason}", [*args, *function.captured()], kwargs)
        finally:
            self._depths[key] -= 1

    def _give_up(self, what: str, args: Args, kwargs: Kwargs) -> Any:
        self.lose_track((args, kwargs), what)
        return self.holding(self.use("unread", args, kwargs), [self.bag(args, kwargs)])

    def _bind(self, function: Function, args: Args, kwargs: Kwargs) -> Kwargs:
        """Give each parameter its argument. After a `*args` of unknown length, that is a choice."""
        given, kwargs, bound = function.tree.args, dict(kwargs), {}
        count = next((i for i, each in enumerate(args) if isinstance(each, Starred)), len(args))
        placed, loose = (
            args[:count],
            [getattr(a, "value", a) if isinstance(a, Starred) else a for a in args[count:]],
        )
        is_from_outside = any(each is ARGUMENTS for each in args)
        positional = [each.arg for each in given.posonlyargs + given.args]
        for index, name in enumerate(positional + [each.arg for each in given.kwonlyargs]):
            default = [function.defaults[name]] if name in function.defaults else []
            if index < min(count, len(positional)):
                bound[name] = placed[index]
            elif name in kwargs:
                bound[name] = kwargs.pop(name)
            elif is_from_outside:
                bound[name] = self.holding(self.node("placeholder", name), default)
                self.optional.update(bound[name] for each in default if each is None)
            else:
                bound[name] = self.vague(*loose, *default) if loose else self.either(*default)
        more = self.node("placeholder", "more") if is_from_outside else None
        rest = [Starred(self.vague(*loose, more))] if loose else []
        if given.vararg:
            bound[given.vararg.arg] = self.collect(tuple, placed[len(positional) :] + rest)
        if given.kwarg:
            pairs = [*kwargs.items(), *(Starred((None, each.value)) for each in rest)]
            bound[given.kwarg.arg] = self.collect(dict, pairs)
        return bound


def is_library(callee: Any) -> bool:
    """Tell whether `callee` belongs to Python, NumPy, PyTorch or the utilities of transformers.

    Such code knows no model's layers. It may call a module, but does not reach inside it.
    """
    function = getattr(callee, "__func__", callee)
    if isinstance(function, FunctionType):
        module = function.__globals__.get("__name__", "")
    else:
        module = callee.__module__ if isinstance(callee, type) else "builtins"
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's package may be called `code`, too
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return not file.endswith(".py") or file.startswith(_STANDARD_LIBRARY)
    return package in ("torch", "numpy") or module.startswith(_BOOKKEEPING)


def getter_of(member: Any) -> Any:
    """Return the function behind a property, cached or not. Any other member has None."""
    if isinstance(member, cached_property):
        return member.func
    return member.fget if isinstance(member, property) else None


def _unwrapped(function: Any) -> Any:
    """Look through the decorators of libraries."""
    return inspect.unwrap(function, stop=lambda each: not is_library(each))


def _identity(value: Any) -> Any:
    """Return the same for two objects that lead to the same code."""
    if isinstance(value, MethodType):
        return id(value.__self__), value.__func__
    return value.tree if isinstance(value, Function) else id(value)


def _is_function(value: Any) -> bool:
    return isinstance(value, Function) or (callable(value) and not isinstance(value, nn.Module))


def _names_in(owner: Any) -> list[str]:
    """Name the attributes that a computed name may refer to."""
    if not isinstance(owner, nn.Module):
        return list(vars(owner))
    tensors = (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
    own = [name for name in vars(owner) if not hasattr(_BARE, name)]
    return [*own, *(name for name, _ in (*owner.named_children(), *tensors))]


_BARE = nn.Module()
