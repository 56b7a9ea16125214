"""Reading the body of one function, along every path through it."""

import ast
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .expressions import OPERATORS, Expressions, UnreadableError, assigned_in
from .values import MUTABLE, Function

Path: TypeAlias = dict[str, Any]  # the variables at the end of one way through the code


@dataclass
class _Loop:
    breaks: list[Path] = field(default_factory=list)
    continues: list[Path] = field(default_factory=list)


class Body(Expressions):
    """Each method `_If` reads the statement `ast.If`, and returns True if the path ends there."""

    def __init__(self, reader: Any, function: Function, arguments: dict[str, Any]) -> None:
        super().__init__(reader, function, arguments)
        self._results: list[Any] = []
        self._exits: list[Path] = []
        self._loops: list[_Loop] = []
        self._attempts: list[list[Path]] = []  # where each open `try` may have been interrupted
        self._globals: set[str] = set()

    def result(self) -> Any:
        """Read the function, and return what it returns."""
        tree = self.function.tree
        if isinstance(tree, ast.Lambda):
            return self.value(tree.body)
        self._block([*tree.body, ast.Return()])
        self._join(self._exits)  # for the inner functions that outlive the call
        if self.yielded:
            return self.reader.vague(self.yielded)
        return self.reader.either(*self._results, name="result")

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name) and target.id in self._globals:
            self.reader.store(self.function.module, target.id, value)
        else:
            super().assign(target, value)

    def _block(self, statements: list[ast.stmt]) -> bool:
        for statement in statements:
            for states in self._attempts:
                states.append(dict(self.variables.now))
            if self.visit(statement):
                return True
        return False

    def _path(self, start: Path, statements: list[ast.stmt]) -> list[Path]:
        """Read `statements` from `start`. Return the path at their end, if one gets there."""
        self.variables.now = dict(start)
        return [] if self._block(statements) else [self.variables.now]

    def _join(self, paths: list[Path]) -> bool:
        if paths:
            self.variables.now = self.merged(paths) if len(paths) > 1 else paths[0]
        return not paths

    # Plain statements

    def _Expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.value(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        reader, left, right = self.reader, self.value(node.target), self.value(node.value)
        function = OPERATORS[type(node.op)]
        for each in reader.held(left):
            if isinstance(each, MUTABLE):
                reader.change(each, None, right)
        if not isinstance(left, MUTABLE):
            function = getattr(operator, f"i{function.__name__.rstrip('_')}")
        self.assign(node.target, reader.operate(function, left, right))

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            self.assign(target, None)

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Global(self, node: ast.Global) -> None:
        self._globals.update(node.names)

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            self.variables.now[alias.asname or module] = self._module(module)

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        package = (self.function.module.get("__package__") or "").split(".")
        parents = package[: len(package) + 1 - node.level] if node.level else []
        module = self._module(".".join([*parents, *filter(None, [node.module])]))
        for alias in node.names:
            value = self.reader.attribute(module, alias.name)
            self.variables.now[alias.asname or alias.name] = value

    def _module(self, name: str) -> Any:
        if name in sys.modules:
            return sys.modules[name]
        node = self.reader.vague()
        node.meta["unimported"] = name
        return node

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        if any(isinstance(each, ast.Nonlocal) for each in ast.walk(node)):
            raise UnreadableError("lets an inner function assign its variables")
        value: Any = self.inner_function(node)
        for decorator in reversed(node.decorator_list):
            value = self.reader.call(self.value(decorator), [value], {})
        self.variables.now[node.name] = value

    def _Assert(self, node: ast.Assert) -> bool:
        return self.reader.truth(self.value(node.test)) is False

    def _With(self, node: ast.With) -> bool:
        contexts = [self.value(item.context_expr) for item in node.items]
        for item, context in zip(node.items, contexts, strict=True):
            if item.optional_vars is not None:
                self.assign(item.optional_vars, self.reader.vague(self.reader.bag(context)))
        if any("suppress" in ast.dump(item.context_expr) for item in node.items):
            return self._Try(ast.Try(node.body, [ast.ExceptHandler(body=[])], [], []))
        return self._block(node.body)

    # Statements that end a path

    def _Return(self, node: ast.Return) -> bool:
        self._results.append(self.value(getattr(node, "value", None)))
        self._exits.append(dict(self.variables.now))
        return True

    def _Raise(self, node: ast.Raise) -> bool:
        self.value(node.exc)  # an exception can carry a tensor to whoever catches it
        return True

    def _Break(self, node: ast.Break) -> bool:
        self._loops[-1].breaks.append(self.variables.now)
        return True

    def _Continue(self, node: ast.Continue) -> bool:
        self._loops[-1].continues.append(self.variables.now)
        return True

    # Branches and loops

    def _If(self, node: ast.If) -> bool:
        if (truth := self.reader.truth(self.value(node.test))) is not None:
            return self._block(node.body if truth else node.orelse)
        start = self.variables.now
        return self._join(self._path(start, node.body) + self._path(start, node.orelse))

    def _Match(self, node: ast.Match) -> bool:
        reader, subject = self.reader, self.value(node.subject)
        start, paths = self.variables.now, []
        for case in node.cases:
            self.variables.now = dict(start)
            matches = self._matches(case.pattern, subject)
            if matches is not False and case.guard is not None:
                matches = reader.truth(self.value(case.guard)) and matches
            if matches is not False:
                paths += self._path(self.variables.now, case.body)
            if matches:
                return self._join(paths)
        return self._join([*paths, start])

    def _matches(self, pattern: ast.pattern, subject: Any) -> bool | None:
        reader = self.reader
        if isinstance(pattern, ast.MatchValue):
            return reader.truth(reader.operate(operator.eq, subject, self.value(pattern.value)))
        if isinstance(pattern, ast.MatchAs) and not (pattern.pattern or pattern.name):
            return True
        if reader.contents(subject):
            raise UnreadableError("matches a module against a pattern")
        reader.use("match", subject)
        for part in ast.walk(pattern):
            if name := getattr(part, "name", None) or getattr(part, "rest", None):
                self.variables.now[name] = reader.vague(of=subject)
        return None

    def _Try(self, node: ast.Try) -> bool:
        states: list[Path] = []
        self._attempts.append(states)
        ends = self._path(self.variables.now, node.body + node.orelse)
        self._attempts.pop()
        interrupted = self.merged(states + ends)
        for handler in node.handlers:
            caught = {getattr(handler, "name", None) or "": self.reader.vague()}
            ends += self._path(interrupted | caught, handler.body)
        self._path(interrupted, node.finalbody)  # as it runs after an error or a return
        return self._join(ends) or self._block(node.finalbody)

    def _For(self, node: ast.For) -> bool:
        reader, iterable = self.reader, self.value(node.iter)
        if (items := reader.items(iterable)) is None:
            return self._repeat(node, lambda: self.assign(node.target, reader.element(iterable)))
        self._loops.append(loop := _Loop())
        has_ended = False
        for item in items:
            self.assign(node.target, item)
            if has_ended := self._turn(node.body, loop):
                break
        self._loops.pop()
        ends = [] if has_ended else self._path(self.variables.now, node.orelse)
        return self._join(ends + loop.breaks)

    def _While(self, node: ast.While) -> bool:
        return self._repeat(node, lambda: self.reader.truth(self.value(node.test)))

    def _repeat(self, node: ast.For | ast.While, begin: Callable[[], Any]) -> bool:
        """Read a loop of unknown length.

        Two turns show that a value from before the loop is used more than once, and what a turn
        does with the values that the one before has left.
        """
        self._loops.append(loop := _Loop())
        names, ends = assigned_in(node), [dict(self.variables.now)]
        for _ in range(2):
            now = self.variables.now = self.merged(ends)
            now |= {name: self.reader.vague(now[name], name=name) for name in names & now.keys()}
            begin()
            ends.append(dict(self.variables.now))
            if not self._turn(node.body, loop):
                ends.append(self.variables.now)
        self._loops.pop()
        return self._join(self._path(self.merged(ends), node.orelse) + loop.breaks)

    def _turn(self, body: list[ast.stmt], loop: _Loop) -> bool:
        paths = self._path(self.variables.now, body) + loop.continues
        loop.continues = []
        return self._join(paths)
