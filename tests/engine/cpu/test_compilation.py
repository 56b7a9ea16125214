"""What is compiled, what is cached, and what code comes out."""

import itertools
import platform
import re
import shutil
import sys

import numpy as np
import pytest

import numbn
from numbn._engine.cpu.vectors import LANES

from ...processes import ROOT, run_python
from ..support import BFLOAT16

CALL = """
import numbn, numpy as np
print(numbn.fixed_batch_norm(np.float32([[6.0]]), None, None, [0.0], [4.0], eps=0).item())
"""


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "numbn", tmp_path / "numbn", ignore=shutil.ignore_patterns("*.nb?"))
    return tmp_path


def compiled_and_result(checkout, code=CALL):
    """The kernels that a new process had to compile, and what it printed last."""
    *events, result = run_python(code, checkout, NUMBA_DEBUG_CACHE="1").splitlines()
    saved = [re.search(r"(\w+\.\w+)_[0-9a-f]{16}-", e) for e in events if "data saved" in e]
    return sorted(found[1] for found in saved), float(result)


def test_kernels_are_compiled_then_cached_until_a_formula_changes(checkout):
    needed = ["channels.solve", "interleaved.apply", "kernel.run"]
    assert compiled_and_result(checkout) == (needed, 3.0)
    assert compiled_and_result(checkout) == ([], 3.0)
    formulas = checkout / "numbn" / "_engine" / "maths" / "formulas.py"
    formulas.write_bytes(formulas.read_bytes().replace(b"1.0 / sqrt", b"2.0 / sqrt"))
    compiled, result = compiled_and_result(checkout)
    assert (compiled, result) == (needed, 6.0)

    # Training has the same map.
    train = (
        "import numbn, numpy as np; print(numbn.batch_norm(np.float32([[0], [2]]), eps=0).max())"
    )
    compiled, result = compiled_and_result(checkout, train)
    assert (set(compiled) & {"kernel.run", "interleaved.apply"}, result) == (set(), 2.0)


def test_an_edit_to_a_formula_outside_the_package_takes_effect(tmp_path):
    code = f"""
        import sys; sys.path.insert(0, {str(tmp_path)!r}); sys.dont_write_bytecode = True
        import numpy as np, own
        from numbn._engine import run
        from numbn._engine.maths import Operation
        row = Operation("own", ("x",), ("k",), outputs=("y",), map=(own.formula,))
        print(run(row, dict(x=np.ones((1, 1)), k=np.ones(1)), 1)["y"].item())
    """
    for number in (2.0, 3.0):
        (tmp_path / "own.py").write_text(f"def formula(x, k): return dict(y={number} * k * x)")
        assert float(run_python(code)) == number


def test_a_damaged_cache_is_compiled_again(tmp_path):
    def zero_the_middle(data):
        return data[: len(data) // 3] + bytes(len(data) // 3) + data[2 * (len(data) // 3) :]

    damages = itertools.cycle([lambda data: data[: len(data) // 2], zero_the_middle, lambda _: b""])
    for pattern in ("nothing yet", "*.nbc", "*.nbi"):
        for path, damage in zip(sorted(tmp_path.rglob(pattern)), damages, strict=False):
            path.write_bytes(damage(path.read_bytes()))
        assert float(run_python(CALL, NUMBA_CACHE_DIR=str(tmp_path))) == 3.0
    assert len(list(tmp_path.rglob("*.nbc"))) == 3
    assert "saved" not in run_python(CALL, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")


def test_without_the_jit_the_error_names_the_setting():
    code = """
        import numbn, numpy, pytest
        with pytest.raises(RuntimeError, match="unset NUMBA_DISABLE_JIT"):
            numbn.batch_norm(numpy.ones((2, 2)))
    """
    run_python(code, NUMBA_DISABLE_JIT="1")


def test_runs_where_no_folder_is_writable(checkout):
    cache = checkout / "numbn" / "_engine" / "cpu" / "__pycache__"
    shutil.rmtree(cache, ignore_errors=True)
    cache.touch()  # a file in the folder's place stops even root
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(cache / "below"))
    assert float(run_python(CALL, checkout, **nowhere)) == 3.0
    assert not list(checkout.rglob("*.nbi"))


def check_conversions(dtype):
    """Every value is read exactly, and those at and around every tie round as NumPy's do."""
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        ties = exact[:-1] / 2 + exact[1:] / 2
        nearby = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        extremes = np.float32([65519.99, 65520, 3.4e38, 1e-30])
        wanted = np.concatenate([exact, ties, *nearby, extremes, -extremes])
        expected = wanted.astype(dtype).astype(np.float32)

    def identity(x, beta):
        zeros = np.zeros(x.size)
        return numbn.fixed_batch_norm(x[None], None, beta, zeros, zeros, eps=1)[0].astype("f4")

    np.testing.assert_array_equal(identity(every, None), exact)
    np.testing.assert_array_equal(identity(np.zeros(wanted.size, dtype), wanted), expected)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=["float16", "bfloat16"])
def test_half_types_convert_exactly(dtype):
    check_conversions(dtype)


def test_float16_converts_exactly_on_a_cpu_with_no_instruction_for_it():
    code = f"from {__name__} import check_conversions; check_conversions('f2')"
    run_python(code, NUMBA_CPU_NAME="generic")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize("planar", [True, False])
def test_the_loops_use_whole_avx_registers(tmp_path, planar):
    code = f"""
        import numpy as np
        from numbn._engine.cpu import steps
        from numbn._engine.maths import operations

        single = np.dtype("f4")
        found = steps.steps_of(steps.Variant(operations.FORWARD, single, single, (), {planar}))
        print(found.reduce.library.get_asm_str(), found.apply.library.get_asm_str())
    """
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    lines = run_python(code, NUMBA_CACHE_DIR=str(tmp_path), **target).splitlines()
    fused = [line for line in lines if "vfmadd" in line]
    for suffix in ("pd", "ps"):  # the sums, and the map
        assert any(line.split()[0].endswith(suffix) and "ymm" in line for line in fused)
    assert not any(line.split()[0].endswith("ss") for line in fused)
    assert any("vmovntps" in line for line in lines)  # a store past the cache


@pytest.mark.skipif(LANES == 8, reason="the other tests have these lanes")
def test_the_loops_are_right_with_eight_lanes():
    code = """
        import numpy as np
        from tests.devices import Cpu
        from tests.engine.fused import assert_fused_right, fused_case
        for shape in [(9, 5, 49), (2, 3, 9), (40, 21), (33, 3, 3)]:
            case = fused_case(np.random.default_rng(0), shape)
            assert_fused_right(Cpu(), case, "relu", modes=["train"])
    """
    run_python(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")


def test_bounds_are_checked_on_request():
    """The kernel is told of a row more than the arrays have."""
    code = """
        import numpy as np, pytest
        from numbn._engine import cpu
        from numbn._engine.maths import operations

        x, each = np.ones((9, 20), "f4"), np.ones(20, "f4")
        arrays = {"x": x, "y": x.copy(), "mean": each, "var": each, "gamma": None, "beta": None}
        row = operations.FIXED_FORWARD
        cpu.launch(row, x.dtype, x.dtype, (9, 20, 1, 1, 9), arrays, (0.0,))
        with pytest.raises(IndexError):
            cpu.launch(row, x.dtype, x.dtype, (10, 20, 1, 1, 10), arrays, (0.0,))
    """
    run_python(code, NUMBA_BOUNDSCHECK="1")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_call_that_must_compile_says_so_once_on_a_terminal(tmp_path):
    def said(terminal):
        code = f"""
            import os, pty, sys, numbn, numpy as np
            ours, theirs = {"pty.openpty()" if terminal else "os.pipe()"}
            sys.stderr = open(theirs, "w")
            x = np.ones((1, 1), "{"f4" if terminal else "f8"}")
            numbn.fixed_batch_norm(x, None, None, [0.0], [1.0])
            print("end", file=sys.stderr, flush=True)
            while not (line := os.read(ours, 999).decode()).strip().endswith("end"):
                print(line, end="")
            print(line)
        """
        return run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).strip().splitlines()[:-1]

    (line,) = said(terminal=True)
    assert "compiling" in line
    assert not said(terminal=True)
    assert not said(terminal=False)
