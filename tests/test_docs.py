"""The examples in the docs, the docstrings and examples/ run."""

import ast
import doctest
import importlib.util
import re
import runpy

import pytest

from .processes import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OPTIONAL = ("flax", "h5py", "jax", "keras", "onnx", "onnxruntime", "torch")
REFERENCE = runpy.run_path(str(ROOT / "docs" / "reference" / "build.py"))


def python_blocks(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    return [block for block in blocks if "cupy" not in block]  # those run with the GPU's tests


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    code = "\n".join(python_blocks(page))
    for package in OPTIONAL:
        if f"import {package}" in code:
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            text = re.sub(r"(.+)\n-+\n", r"## \1\n", target.read_text("utf-8").lower())
            headings = re.findall(r"^#+ (.*)", text, re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("module", REFERENCE["MODULES"])
def test_the_reference_is_what_the_docstrings_give(module):
    if module == "numbn.torch":
        pytest.importorskip("torch")
    written = (ROOT / "docs" / "reference" / f"{module}.md").read_text("utf-8")
    assert written == REFERENCE["page"](module), "run docs/reference/build.py"


@pytest.mark.parametrize(
    "path",
    [path for path in sorted((ROOT / "numbn").rglob("*.py")) if b">>>" in path.read_bytes()],
    ids=lambda path: path.name,
)
def test_docstring_examples(path):
    if "torch" in path.relative_to(ROOT).parts:
        pytest.importorskip("torch")
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    nodes = ast.walk(ast.parse(path.read_text("utf-8")))  # `testmod` misses re-exported classes
    documented = ast.Module | ast.ClassDef | ast.FunctionDef
    text = "\n\n".join(ast.get_docstring(n) or "" for n in nodes if isinstance(n, documented))
    examples = doctest.DocTestParser().get_doctest(text, vars(module), path.name, str(path), 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted
    assert not failed


def run_example(name, *arguments):
    start = f"import runpy, sys; sys.argv[1:] = {list(arguments)}"
    return run_python(f"{start}; runpy.run_path('examples/{name}.py', run_name='__main__')")


def test_a_network_trains_inside_compiled_code():
    assert float(run_example("njit_network").split()[-1].removesuffix("%")) > 95


def test_renormalization_learns_from_batches_that_a_plain_norm_cannot():
    plain, renormalized = map(float, re.findall(r"([\d.]+)%", run_example("renormalization")))
    assert plain < 80
    assert renormalized > 95


def test_a_mask_finds_the_true_statistics_of_padded_sequences_and_they_are_learned_better():
    found = re.findall(
        r"found mean (\S+) and variance (\S+)\. Accuracy: (\d+)%", run_example("padded")
    )
    without, masked = ([float(number) for number in each] for each in found)
    assert masked[:2] == pytest.approx([20, 1.25], abs=0.1)
    assert without[0] < 10
    assert without[2] + 5 < masked[2]


def test_the_example_for_any_model_shows_its_report_and_the_memory_saved():
    if not importlib.util.find_spec("timm"):
        pytest.skip("needs timm")
    printed = run_example("speed_up", "test_efficientnet", "--batch", "2", "--size", "64")
    assert re.search(r"^(\d+) of \1 converted, [1-9]", printed, re.M)
    stock, fused, recomputed = map(int, re.findall(r"(-?\d+)% saved", printed))
    assert stock < fused < recomputed


def test_the_digits_network_learns_at_a_rate_that_only_norms_allow():
    pytest.importorskip("sklearn")
    scores = re.findall(r"([\d.]+)% +([\d.]+)%", run_example("digits"))
    without, with_norms = map(float, scores[-1])
    assert without < 50 < 95 < with_norms


def test_the_gradient_penalty_is_the_same_after_convert():
    pytest.importorskip("torch")
    before, after = map(float, re.findall(r"loss of ([\d.]+)", run_example("gradient_penalty")))
    assert after == pytest.approx(before, rel=1e-3)
