"""What is compiled, what is cached, and what code comes out."""

import platform
import shutil

import numpy as np
import pytest

import numbn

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


def test_one_kernel_is_compiled_then_cached_until_a_formula_changes(checkout):
    def call():
        *events, result = run_python(CALL, checkout, NUMBA_DEBUG_CACHE="1").splitlines()
        return sum("data saved" in event and "kernel." in event for event in events), float(result)

    assert call() == (1, 3.0)
    assert call() == (0, 3.0)
    formulas = checkout / "numbn" / "_engine" / "maths" / "formulas.py"
    formulas.write_bytes(formulas.read_bytes().replace(b"1.0 / sqrt", b"2.0 / sqrt"))
    assert call() == (1, 6.0)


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
    code = (
        "from tests.engine.cpu.test_compilation import check_conversions; check_conversions('f2')"
    )
    run_python(code, NUMBA_CPU_NAME="generic")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize("planar", [True, False])
def test_the_loops_use_whole_avx_registers(tmp_path, planar):
    code = f"""
        from numbn._engine.maths import operations
        from numbn._engine.cpu.kernel import compile_kernel
        kernel = compile_kernel(operations.FORWARD, "float32", (True,), {planar})
        print(kernel._library.get_asm_str())
    """
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    lines = run_python(code, NUMBA_CACHE_DIR=str(tmp_path), **target).splitlines()
    fused = [line for line in lines if "vfmadd" in line]
    for suffix in ("pd", "ps"):  # the sums, and the map
        assert any(line.split()[0].endswith(suffix) and "ymm" in line for line in fused)
    assert not any(line.split()[0].endswith("ss") for line in fused)
