"""The value of each kind of expression, within one call of a function."""

import ast
import builtins
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import fx

from ..._source import Definition
from .values import Function, Starred, pattern_of

if TYPE_CHECKING:
    from .objects import Reader

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class UnreadableError(Exception):
    """The code cannot be followed. The message says why, and follows the function's name."""


class Variables(Mapping[str, Any]):
    """The local variables on the path that is being read. An inner function sees them change."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.now = values

    def __getitem__(self, name: str) -> Any:
        return self.now[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.now)

    def __len__(self) -> int:
        return len(self.now)


class Expressions:
    """Each method `_Name` evaluates the syntax node `ast.Name`, and likewise for the others."""

    def __init__(self, reader: "Reader", function: Function, arguments: dict[str, Any]) -> None:
        self.reader, self.function = reader, function
        self.variables = Variables(arguments)
        self.yielded: list[Any] = []
        self._receiver = next(iter(arguments.values()), None)  # for `super()`

    def value(self, node: ast.expr | None) -> Any:
        return None if node is None else self.reader.admit(self.visit(node))

    def visit(self, node: ast.AST) -> Any:
        if (method := getattr(self, f"_{type(node).__name__}", None)) is None:
            raise UnreadableError(
                f"has syntax that is not followed, at line {vars(node)['lineno']}"
            )
        return method(node)

    def assign(self, target: ast.expr, value: Any) -> None:
        reader = self.reader
        match target:
            case ast.Name(name):
                self.variables.now[name] = value
            case ast.Attribute(owner, name):
                reader.store(self.value(owner), self._mangled(name), value)
            case ast.Subscript(owner, index):
                reader.store(self.value(owner), None, value, self.value(index))
            case ast.Starred(inner):
                self.assign(inner, reader.vague([value]))
            case ast.Tuple(targets) | ast.List(targets):
                for each, item in zip(targets, self._unpacked(targets, value), strict=True):
                    self.assign(each, item)

    def _unpacked(self, targets: list[ast.expr], value: Any) -> list[Any]:
        reader, count = self.reader, len(targets)
        if not any(isinstance(target, ast.Starred) for target in targets):
            if (items := reader.items(value)) is not None and len(items) == count:
                return items
            if isinstance(value, fx.Node):
                return [reader.item(value, index) for index in range(count)]
        return [reader.element(value) for _ in targets]

    def perhaps(self, node: ast.expr) -> Any:
        """Evaluate an expression that may be skipped."""
        before = dict(self.variables.now)
        value = self.value(node)
        self.variables.now = self.merged([before, self.variables.now])
        return value

    def merged(self, paths: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the variables where these paths meet."""
        names = dict.fromkeys(name for path in paths for name in path)
        return {
            name: self.reader.either(*(path[name] for path in paths if name in path), name=name)
            for name in names
        }

    def inner_function(self, tree: Definition) -> Function:
        given = tree.args
        names = [each.arg for each in given.posonlyargs + given.args]
        pairs: list[Any] = [*zip(reversed(names), reversed(given.defaults), strict=False)]
        pairs += zip((each.arg for each in given.kwonlyargs), given.kw_defaults, strict=True)
        defaults = {name: self.value(node) for name, node in pairs if node is not None}
        enclosing = ChainMap[str, Any](self.variables, self.function.enclosing)  # type: ignore[arg-type]
        return Function(tree, self.function.module, enclosing, defaults, self.function.owner)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        if node.id in self.variables.now:
            return self.variables.now[node.id]
        if node.id in self.function.enclosing:
            return self.function.enclosing[node.id]
        if node.id in (module := self.function.module):
            return self.reader.consult(module, node.id, module[node.id])
        return getattr(builtins, node.id) if hasattr(builtins, node.id) else self.reader.vague()

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.value(node.value))
        return value

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.reader.attribute(self.value(node.value), self._mangled(node.attr))

    def _mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__")
        return f"_{self.function.owner.lstrip('_')}{name}" if is_private else name

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.reader.item(self.value(node.value), self.value(node.slice))

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(self.value(node.lower), self.value(node.upper), self.value(node.step))

    def _Lambda(self, node: ast.Lambda) -> Any:
        return self.inner_function(node)

    def _Yield(self, node: ast.Yield) -> Any:
        self.yielded.append(self.value(node.value))
        return self.reader.vague()

    def _YieldFrom(self, node: ast.YieldFrom) -> Any:
        self.yielded.append(self.reader.element(self.value(node.value)))
        return self.reader.vague()

    # Operators

    def _BinOp(self, node: ast.BinOp) -> Any:
        operands = self.value(node.left), self.value(node.right)
        return self.reader.operate(OPERATORS[type(node.op)], *operands)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.value(node.operand)
        if isinstance(node.op, ast.Not):
            return self._negated(operand)
        return self.reader.operate(OPERATORS[type(node.op)], operand)

    def _negated(self, value: Any) -> Any:
        return self.reader.vague() if (truth := self.reader.truth(value)) is None else not truth

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        results: list[Any] = []
        for operand in node.values:
            value = self.perhaps(operand) if results else self.value(operand)
            if operand is node.values[-1]:
                break
            if (truth := self.reader.truth(value)) is None:
                results.append(value)
            elif truth == isinstance(node.op, ast.Or):
                break
        # In `unknown and False`, the result is false whichever operand gives it.
        is_decided = isinstance(value, bool) and value == isinstance(node.op, ast.Or)
        result = self.reader.either(*results, value)
        if is_decided and results:
            result.meta["truth"] = value
        return result

    def _Compare(self, node: ast.Compare) -> Any:
        reader, left, results = self.reader, self.value(node.left), []
        for op, operand in zip(node.ops, node.comparators, strict=True):
            right = self.value(operand)
            if isinstance(op, ast.Is | ast.IsNot):
                result = reader.are_same(left, right)
            elif isinstance(op, ast.In | ast.NotIn):
                result = reader.operate(operator.contains, right, left)
            else:
                result = reader.operate(OPERATORS[type(op)], left, right)
            results.append(self._negated(result) if type(op) in (ast.IsNot, ast.NotIn) else result)
            left = right
        return results[0] if len(results) == 1 else reader.call(all, [results], {})

    def _IfExp(self, node: ast.IfExp) -> Any:
        if (truth := self.reader.truth(self.value(node.test))) is None:
            return self.reader.either(self.perhaps(node.body), self.perhaps(node.orelse))
        return self.value(node.body if truth else node.orelse)

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        pieces = list(map(self.value, node.values))
        if all(isinstance(piece, str) for piece in pieces):
            return "".join(pieces)
        text = self.reader.vague(of=pieces)  # it may name an attribute, as `f"block{i}"` does
        text.meta["pattern"] = "".join(
            pattern_of(p) if isinstance(p, str) and pattern_of(p) else ".*" for p in pieces
        )
        return text

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.value(node.value)
        if convert := {ord("s"): str, ord("r"): repr, ord("a"): ascii}.get(node.conversion):
            value = self.reader.call(convert, [value], {})
        return self.reader.call(format, [value, self.value(node.format_spec) or ""], {})

    # Calls and containers

    def _Call(self, node: ast.Call) -> Any:
        reader = self.reader
        if isinstance(node.func, ast.Attribute):
            owner, name = self.value(node.func.value), self._mangled(node.func.attr)
            if isinstance(owner, fx.Node) and not reader.held(owner):
                args, kwargs = self._arguments(node)
                return reader.call_unknown(name, [owner, *args], kwargs)
            callee = reader.admit(reader.attribute(owner, name))
        else:
            callee = self.value(node.func)
        if callee is super and not node.args:
            kind = self.function.enclosing.get("__class__")
            return reader.call(super, [kind, self._receiver], {})
        return reader.call(callee, *self._arguments(node))

    def _arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self._spread(node.args), {}
        for keyword in node.keywords:
            value = self.value(keyword.value)
            if keyword.arg is not None:
                kwargs[keyword.arg] = value
            elif isinstance(value, dict):
                kwargs.update(value)
            else:
                args.append(Starred(self.reader.element(value)))
        return args, kwargs

    def _spread(self, nodes: list[ast.expr]) -> list[Any]:
        values = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                values.append(self.value(node))
            elif (items := self.reader.items(value := self.value(node.value))) is None:
                known = value.meta.get("items") if isinstance(value, fx.Node) else None
                values += known or [Starred(self.reader.element(value))]
            else:
                values += items
        return values

    def _Tuple(self, node: ast.Tuple) -> Any:
        return self.reader.collect(tuple, self._spread(node.elts))

    def _List(self, node: ast.List) -> Any:
        return self.reader.collect(list, self._spread(node.elts))

    def _Set(self, node: ast.Set) -> Any:
        return self.reader.collect(set, self._spread(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        pairs: list[Any] = []
        for key, value in zip(node.keys, map(self.value, node.values), strict=True):
            if key is not None:
                pairs.append((self.value(key), value))
            elif isinstance(value, dict):
                pairs += value.items()
            else:
                pairs.append(Starred((None, self.reader.element(value))))
        return self.reader.collect(dict, pairs)

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        return self._comprehension(list, node.generators, node.elt)

    _GeneratorExp = _ListComp

    def _SetComp(self, node: ast.SetComp) -> Any:
        return self._comprehension(set, node.generators, node.elt)

    def _DictComp(self, node: ast.DictComp) -> Any:
        return self._comprehension(dict, node.generators, ast.Tuple([node.key, node.value]))

    def _comprehension(self, kind: type, loops: list[ast.comprehension], item: ast.expr) -> Any:
        own = {name for loop in loops for name in assigned_in(loop.target)}
        if any(isinstance(n, ast.NamedExpr) for part in (item, *loops) for n in ast.walk(part)):
            raise UnreadableError("assigns a variable inside a comprehension")
        hidden = {name: value for name, value in self.variables.now.items() if name in own}
        items = list(self._generate(loops, item))
        self.variables.now.update(hidden)
        return self.reader.collect(kind, items)

    def _generate(self, loops: list[ast.comprehension], item: ast.expr) -> Iterator[Any]:
        if not loops:
            yield self.value(item)
            return
        reader, (loop, *inner) = self.reader, loops
        items = reader.items(iterable := self.value(loop.iter))
        # Two turns of an unknown number show that a value from outside is used more than once.
        for each in [reader.element(iterable)] * 2 if items is None else items:
            self.assign(loop.target, each)
            truths = []
            for test in loop.ifs:
                truths.append(reader.truth(self.value(test)))
                if truths[-1] is False:
                    break
            else:
                is_certain = items is not None and all(truths)
                for value in self._generate(inner, item):
                    yield value if is_certain or isinstance(value, Starred) else Starred(value)


def assigned_in(*trees: ast.AST) -> set[str]:
    """Return the names of the variables that this code assigns."""
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
