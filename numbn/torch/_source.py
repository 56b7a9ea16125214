"""The syntax tree of a function, for those who reason about what a model's code does.

A file may have been edited since it was imported. So a tree is given out only if its source still
compiles to the very code that the function runs.
"""

import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType

Definition = ast.FunctionDef | ast.Lambda


def syntax_tree(function: object) -> Definition | None:
    """Return the definition of a plain Python function, or None if its source is not at hand.

    Decorators are not looked through: a wrapper gives the wrapper's own tree. Line numbers are
    those of the file. The tree is shared between callers, so copy it before changing it.
    """
    if not isinstance(function, FunctionType):
        return None
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _definition(code, source)


@functools.lru_cache(maxsize=1024)
def _definition(code: CodeType, source: str) -> Definition | None:
    """Find the definition in `source` that compiles to `code`."""
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        module, compiled = _parse(source, flags)
    except (SyntaxError, ValueError):
        return None
    found = [
        (statement, node)
        for statement in module.body
        if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0)
        for node in ast.walk(statement)
        if isinstance(node, Definition)
        and _first_line(node) == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) > 1:  # lambdas on one line
        found = [pair for pair in found if _has_in_body(pair[1], code)][-1:]
    if not found:
        return None
    statement, definition = found[0]
    # A notebook compiles each statement alone, which can give other bytecode than a whole file.
    if code in compiled or code in _compile(ast.Module([statement], []), flags):
        return definition
    return None


@functools.lru_cache(maxsize=16)
def _parse(source: str, flags: int) -> tuple[ast.Module, list[CodeType]]:
    """Return a file's tree and all the code objects that it compiles to."""
    with warnings.catch_warnings(action="ignore"):
        module = ast.parse(source)
    return module, _compile(module, flags)


def _compile(module: ast.Module, flags: int) -> list[CodeType]:
    with warnings.catch_warnings(action="ignore"):
        return list(codes_in(compile(module, "<source>", "exec", flags, dont_inherit=True)))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _has_in_body(node: Definition, code: CodeType) -> bool:
    """Tell whether `node` is a lambda whose body holds all the instructions of `code`."""
    if not isinstance(node, ast.Lambda):
        return False
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((a, b), (c, d)) for a, c, b, d in code.co_positions() if d]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)


def _first_line(node: ast.stmt | ast.Lambda) -> int:
    """Return the line that Python records for a definition, which is its first decorator's."""
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
