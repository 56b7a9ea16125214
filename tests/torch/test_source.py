"""A function's syntax tree is given out only while its source matches its code."""

import ast
import linecache
import runpy

import pytest

torch = pytest.importorskip("torch")

from numbn.torch._source import syntax_tree  # noqa: E402

SOURCE = """
import math

class Block(dict):
    @staticmethod
    def forward(x):
        return math.floor(x) + 1

    def parent(self):
        return super().keys(), self.__private
"""


def test_methods_give_their_own_definitions(tmp_path):
    (tmp_path / "block.py").write_text(SOURCE)
    block = runpy.run_path(str(tmp_path / "block.py"))["Block"]
    assert ast.unparse(syntax_tree(block.forward).body) == "return math.floor(x) + 1"
    assert syntax_tree(block.parent).name == "parent"
    assert syntax_tree(torch.nn.Sequential.forward).name == "forward"


def test_a_file_edited_since_its_import_gives_no_tree(tmp_path):
    (tmp_path / "block.py").write_text(SOURCE)
    block = runpy.run_path(str(tmp_path / "block.py"))["Block"]
    (tmp_path / "block.py").write_text(SOURCE.replace("+ 1", "+ 2"))
    linecache.checkcache()
    assert syntax_tree(block.forward) is None


def test_a_function_without_source_gives_no_tree():
    assert syntax_tree(eval("lambda x: x")) is None
    assert syntax_tree(torch.relu) is None


def test_lambdas_on_one_line_are_told_apart():
    first, second = (lambda x: x + 1), (lambda x: lambda: x * 2)
    bodies = [ast.unparse(syntax_tree(each).body) for each in (first, second, second(0))]
    assert bodies == ["x + 1", "lambda: x * 2", "x * 2"]
