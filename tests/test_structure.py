"""Each package says what it offers, and no other reaches past that."""

import ast
import importlib.util

import pytest

from .processes import ROOT

SOURCES = sorted((ROOT / "numbn").rglob("*.py"))


def offers(package):
    tree = ast.parse((ROOT.joinpath(*package) / "__init__.py").read_text("utf-8"))
    assignments = (node for node in tree.body if isinstance(node, ast.Assign))
    return next(
        ast.literal_eval(a.value) for a in assignments if ast.unparse(a.targets) == "__all__"
    )


def trespasses(source, home):
    """The imports that lead through a package other than `home` by a name that it keeps back."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), ".".join(home)
            )
            for alias in node.names:
                path = (*module.split("."), alias.name)
                for depth in range(1, len(path)):
                    package = path[:depth]
                    is_foreign = ROOT.joinpath(*package).is_dir() and home[:depth] != package
                    if is_foreign and path[depth] not in offers(package):
                        yield ".".join(path)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_a_module_imports_only_what_is_offered(path):
    assert not list(trespasses(path.read_text("utf-8"), path.parent.relative_to(ROOT).parts))


def test_reaching_past_an_offer_is_seen():
    source = "from .._engine.cpu.planar import reduce"
    assert set(trespasses(source, ("numbn", "torch"))) == {"numbn._engine.cpu.planar.reduce"}
