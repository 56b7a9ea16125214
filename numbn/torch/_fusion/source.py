"""Finding the sites in a method's source, and compiling a copy of the method that can fuse them.

    self.act(self.bn(x))    becomes    finish(self.act, call_norm(self, followers, self.bn, x))

    x = self.bn(x)          becomes    x, done = call_norm(self, followers, self.bn, x)
    x = self.act(x)                    x = x if done > 0 else self.act(x)

Where nothing is fused, the copy makes the same calls as the method, in the same order.
"""

import __future__

import ast
import copy
import functools
import itertools
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from .._source import codes_in, syntax_tree
from . import calls
from .activations import METHODS, Follower, attribute_of_self, follower_in, resolved

# The `norm` of a site in a norm's own code, where it calls `F.batch_norm` or a base's `forward`.
INSIDE = ""
# In a `norm`, the member of a container that a variable picks, as in "norms.*".
ANY = "*"

_PREFIX = "_numbn_"  # of the names that the copy adds
_DONE = f"{_PREFIX}done"
_READ_LOCALS = {"locals", "vars", "dir", "eval", "exec"}


class Site(NamedTuple):
    norm: str  # its name below `self`, or INSIDE
    followers: tuple[Follower, ...]
    has_residual: bool


class _Rewriter(ast.NodeTransformer):
    """Collects the calls that may be sites, and rewrites those of the `chosen` norms."""

    def __init__(
        self, method: FunctionType, tree: ast.FunctionDef, chosen: Any, fuse: bool
    ) -> None:
        self.method, self.tree, self.chosen, self.fuse = method, tree, chosen, fuse
        self.sites: list[Site] = []
        self.values: dict[str, Any] = {}  # of the free variables that the copy adds
        nodes = list(ast.walk(tree))
        self.reads = [
            n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is not ast.Store
        ]
        self.reads += [ast.unparse(n.target) for n in nodes if isinstance(n, ast.AugAssign)]
        self.has_try = any(isinstance(node, ast.Try | ast.TryStar) for node in nodes)
        loops = (n for n in nodes if isinstance(n, ast.For | ast.comprehension))
        self.members = dict(
            pair for loop in loops for pair in self._members(loop.target, loop.iter)
        )

    def _members(self, target: ast.expr, source: ast.expr) -> Iterator[tuple[str, str]]:
        """Yield each variable of a loop that runs over an attribute of `self`, with that one."""
        match target, source:
            case ast.Name(name), _ if container := attribute_of_self(source, self.method):
                yield name, container
            case ast.Tuple([_, each]), ast.Call(ast.Name("enumerate"), [inner, *_]):
                yield from self._members(each, inner)
            case ast.Tuple(targets), ast.Call(ast.Name("zip"), sources):
                for pair in zip(targets, sources, strict=False):
                    yield from self._members(*pair)

    def _norm_in(self, node: ast.AST) -> str | None:
        """Return the `norm` of the site that this call would be, or None if it cannot be one."""
        match callee := getattr(node, "func", None):
            case None:
                return None
            case ast.Name(name) if name in self.members:
                return f"{self.members[name]}.{ANY}"
            case ast.Subscript(base, index) if name := attribute_of_self(base, self.method):
                return f"{name}.{index.value if isinstance(index, ast.Constant) else ANY!s}"
            case ast.Attribute(base, "forward") if not attribute_of_self(callee, self.method):
                is_super = isinstance(base, ast.Call) and ast.unparse(base.func) == "super"
                return INSIDE if is_super or isinstance(resolved(base, self.method), type) else None
        function = resolved(callee, self.method)
        if function is F.batch_norm or function is torch.batch_norm:
            return INSIDE
        return attribute_of_self(callee, self.method) or None

    def _free(self, value: Any) -> ast.Name:
        self.values[name := f"{_PREFIX}{len(self.values)}"] = value
        return ast.Name(name, ast.Load())

    def _site(self, call: Any, followers: tuple[Follower, ...]) -> ast.expr | None:
        """Note a call as a site. If it is to be rewritten, return the call that stands for it."""
        norm = self._norm_in(call)
        assert norm is not None
        followers = followers if self.fuse else ()
        self.sites.append(
            Site(norm, followers, any(each.arg == "residual" for each in call.keywords))
        )
        if norm not in self.chosen or not (followers or norm == INSIDE):
            return None
        self.generic_visit(call)
        helper = self._free(calls.call_inside if norm == INSIDE else calls.call_norm)
        owner = ast.Name(self.method.__code__.co_varnames[0], ast.Load())
        arguments = [owner, self._free(followers), call.func, *call.args]
        return ast.copy_location(ast.Call(helper, arguments, call.keywords), call)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        follower, inner = follower_in(node, self.method) or (None, node)
        if follower and self._norm_in(inner) is not None and self._norm_in(node) not in self.chosen:
            if new := self._site(inner, (follower,)):
                is_method = follower.callee in METHODS.values()
                arguments = [self._free(follower.callee) if is_method else node.func, new]
                found = ast.Call(self._free(calls.finish), arguments + node.args[1:], node.keywords)
                return ast.copy_location(found, node)
            self.sites.append(Site(self._norm_in(node) or ANY, (), False))
            return self.generic_visit(node)
        if self._norm_in(node) is not None and (new := self._site(node, ())):
            return ast.copy_location(ast.Subscript(new, ast.Constant(0), ast.Load()), node)
        return self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if node is not self.tree and isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            return node  # its names have other meanings
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list):
                setattr(node, field, list(self._joined(block)))
        return super().generic_visit(node)

    def _joined(self, block: list[ast.stmt]) -> Iterator[ast.stmt]:
        """Rewrite each `x = self.bn(...)` of a block together with its followers."""
        for place, statement in enumerate(block):
            match head := self._unguarded(statement):
                case ast.Assign([ast.Name(name)], call) if self._norm_in(call) in self.chosen:
                    chain = list(self._followers(name, block[place + 1 :])) if self.fuse else []
                    if chain and (new := self._site(call, tuple(link[0] for link in chain))):
                        done = ast.Name(_DONE, ast.Store())
                        head.targets, head.value = (
                            [ast.Tuple([*head.targets, done], ast.Store())],
                            new,
                        )
                        for count, (_, later, value) in enumerate(chain):
                            choice = ast.parse(f"{value} if {_DONE} > {count} else 0", mode="eval")
                            for part in ast.walk(choice):
                                ast.copy_location(part, later)
                            choice.body.orelse, later.value = later.value, choice.body  # type: ignore[attr-defined]
                        yield ast.copy_location(ast.Assign([done], ast.Constant(0)), statement)
            yield statement

    def _unguarded(self, statement: ast.stmt) -> Any:
        """Look through `if self.act is not None:` around a call of that same attribute."""
        match statement:
            case ast.If(test, [ast.Assign(_, ast.Call(callee)) as inner], []):
                name = ast.unparse(callee)
                return inner if ast.unparse(test) in (name, f"{name} is not None") else statement
        return statement

    def _followers(self, name: str, block: list[ast.stmt]) -> Iterator[tuple[Follower, Any, str]]:
        """Yield the calls that the variable goes through next, while nothing else can read it."""
        code = self.method.__code__
        for statement in block:
            inner = self._unguarded(statement)
            found = follower_in(getattr(inner, "value", None), self.method)
            is_local = name in code.co_varnames[1:] and name not in code.co_cellvars
            if not (found and is_local and ast.unparse(found[1]) == name):
                return
            if self._norm_in(inner.value) in self.chosen:
                return
            match inner:
                case ast.Assign([ast.Name(target)]) if target == name or (
                    inner is statement and self.reads.count(name) == 1
                ):
                    yield found[0], inner, name
                    name = target
                    continue
                case ast.Return() if not self.has_try:
                    yield found[0], inner, name
            return


def names_in(method: Any) -> set[str]:
    """Return the attributes and globals that `method` mentions. This needs no source."""
    codes = codes_in(method.__code__) if isinstance(method, FunctionType) else ()
    return {name for code in codes for name in code.co_names}


def _cached(function: Any) -> Any:
    """Cache a function of a method by the method's code too, which a notebook may replace."""
    by_code = functools.lru_cache(1024)(lambda _, *arguments: function(*arguments))
    return functools.wraps(function)(lambda method, *rest: by_code(method.__code__, method, *rest))


def _rewrite(method: FunctionType, chosen: Any, fuse: bool) -> _Rewriter | None:
    tree, code = syntax_tree(method), method.__code__
    if not (isinstance(tree, ast.FunctionDef) and code.co_argcount):
        return None
    stored = (
        n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is not ast.Load
    )
    if _READ_LOCALS & names_in(method) or code.co_varnames[0] in stored:
        return None
    rewriter = _Rewriter(method, copy.deepcopy(tree), chosen, fuse)
    rewriter.visit(rewriter.tree)
    return rewriter


@_cached
def norms_called(method: FunctionType) -> frozenset[str]:
    """Return the names of all that `method` calls in a way that a site can be made of."""
    rewriter = _rewrite(method, (), False)
    return frozenset(site.norm for site in rewriter.sites) if rewriter else frozenset()


@_cached
def rewritten(
    method: FunctionType, norms: frozenset[str], fuse: bool
) -> tuple[FunctionType | None, list[Site]]:
    """Return a copy of `method` that uses `calls` for these norms, and the norms' sites in it.

    The copy is None if it would be the same as the method.
    """
    if not (rewriter := _rewrite(method, norms, fuse)):
        return None, []
    sites = [site for site in rewriter.sites if site.norm in norms]
    return _compiled(method, rewriter.tree, rewriter.values) if rewriter.values else None, sites


def _compiled(method: FunctionType, tree: ast.FunctionDef, values: dict[str, Any]) -> FunctionType:
    """Make a function of `tree`, with `values` and the globals and closure of `method`."""
    old = method.__code__
    cells = dict(zip(old.co_freevars, method.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in values.items()}
    # Private names are mangled with the name of the innermost class, less its leading underscores.
    scopes = itertools.pairwise(old.co_qualname.split("."))
    classes = ["", *(scope for scope, inner in scopes if "<locals>" not in (scope, inner))]
    owner = f"________{classes[-1]}"  # no global has this name, which would be hidden
    module: Any = ast.parse(f"def outer({', '.join(cells)}):\n class {owner}: pass")
    tree.decorator_list, module.body[0].body[0].body = [], [tree]
    flags = old.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), old.co_filename, "exec", flags, True)
    code = next(
        each for each in codes_in(code) if each.co_qualname.endswith(f"{owner}.{tree.name}")
    )
    closure = tuple(cells.get(name, CellType()) for name in code.co_freevars)
    code = code.replace(co_qualname=old.co_qualname)
    new = FunctionType(code, method.__globals__, method.__name__, method.__defaults__, closure)
    new.__kwdefaults__ = method.__kwdefaults__
    return new
