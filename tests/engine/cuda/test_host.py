"""The real numba-cuda without a GPU: what is imported, and the errors."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import numbn

from ...devices import GPUS

if GPUS:
    pytest.skip("is about having no driver", allow_module_level=True)


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    return done.stdout + done.stderr


def test_working_on_the_cpu_imports_nothing_of_cuda():
    code = (
        "import sys, numpy, numbn\n"
        "layer = numbn.BatchNorm(2); layer(numpy.ones((3, 2), 'f4')); layer.state_dict()\n"
        "print([m for m in sys.modules if m.startswith(('numba.cuda', 'numbn._engine.cuda'))])"
    )
    assert run(code) == "[]\n"


def test_a_missing_extra_is_named():
    code = "import sys, numbn; sys.modules['numba_cuda'] = None; numbn.BatchNorm(2, device='cuda')"
    assert run(code).endswith("pip install 'numbn[cuda]'\n")


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_a_missing_driver_is_named(device):
    with pytest.raises(RuntimeError, match=r"no NVIDIA GPU with a working driver.*nvidia-smi"):
        numbn.BatchNorm(2, device=device)


@pytest.mark.parametrize(
    ("setup", "reason"),
    [("sys.modules['numba_cuda'] = None", "pip install 'numbn[cuda]'"), ("pass", "no NVIDIA GPU")],
)
def test_the_reason_why_no_kernel_can_run_is_told(setup, reason):
    code = (
        f"import sys, numbn._engine.gpu_support as s; {setup}; print(s.why_unavailable(), end='.')"
    )
    assert reason in (said := run(code))
    assert said.endswith(".")


def test_numbas_simulator_is_refused(monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    said = run("import numbn; numbn.BatchNorm(2, device='cuda')")
    assert said.endswith("unset NUMBA_ENABLE_CUDASIM\n")


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="'cpu', 'cuda' or one such as 'cuda:1', not 'gpu'"):
        numbn.BatchNorm(2, device="gpu")


def test_another_librarys_gpu_array_is_not_copied_to_the_host():
    with pytest.raises(TypeError, match="x is a SimpleNamespace on a GPU; view it as a CuPy array"):
        numbn.batch_norm(SimpleNamespace(__cuda_array_interface__={}))


def test_numpy_is_left_as_it_was():
    probe = "import numpy{}; print(hasattr(numpy, 'row_stack'))"
    assert run(probe.format(", numbn._engine.cuda")) == run(probe.format(""))
