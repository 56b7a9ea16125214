"""The real numba-cuda without a GPU: its errors, its cache, and what it would launch."""

import ctypes
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ...devices import GPUS, SIMULATING

if SIMULATING or GPUS:
    pytest.skip("is about having no driver", allow_module_level=True)

from numba.cuda.cudadrv.driver import Stream

import numbn
from numbn._engine.cuda import Launcher, hardware
from numbn._engine.maths import operations

from . import variants, without_driver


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


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="'cpu', 'cuda' or one such as 'cuda:1', not 'gpu'"):
        numbn.BatchNorm(2, device="gpu")


def test_another_librarys_gpu_array_is_not_copied_to_the_host():
    with pytest.raises(TypeError, match="x is a SimpleNamespace on a GPU; view it as a CuPy array"):
        numbn.batch_norm(SimpleNamespace(__cuda_array_interface__={}))


def test_numpy_is_left_as_it_was():
    probe = "import numpy{}; print(hasattr(numpy, 'row_stack'))"
    assert run(probe.format(", numbn._engine.cuda")) == run(probe.format(""))


def test_a_kernel_is_compiled_once_for_all_processes():
    code = (
        "import pytest, numbn._engine.cuda\n"
        f"from {without_driver.__package__} import variants, without_driver\n"
        "from numbn._engine import cuda\n"
        "without_driver.pretend(pytest.MonkeyPatch())\n"
        "source = variants.streaming('float32', 4, variants.PLAIN[:1])[0]\n"
        "print(len(cuda.hardware.compiled(source).stats.cache_hits))"
    )
    run(code)
    assert run(code) == "1\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("handle", [0, 0x7F00_0000_1000])
@pytest.mark.parametrize("operation", [operations.FORWARD, operations.MOMENTS], ids=["y", "sums"])
def test_each_launch_gets_the_parameters_that_its_ptx_declares(monkeypatch, operation, handle):
    launches = without_driver.pretend(monkeypatch)
    monkeypatch.setattr(hardware, "using", lambda _: pytest.MonkeyPatch.context())
    monkeypatch.setattr(hardware.cuda, "external_stream", Stream)
    place = SimpleNamespace(
        index=0, address=int, stream=lambda: handle, workspace=lambda _: lambda: 2**40
    )
    work = variants.work_of(operation, "float32", (8, 3, 4096))
    Launcher(work, place)([2**41 + 512 * n for n in range(len(work.operands))], [1.0] * 6)

    assert len(launches) == 2 + len(operation.outputs)
    passed_as = {int: "u64", ctypes.c_int64: "u64", ctypes.c_double: "f64"}
    for stream, config, library, *arguments in launches:
        declared = re.findall(r"^\t\.param \.(\w+) ", library.get_asm_str(), re.MULTILINE)
        assert [passed_as[type(argument)] for argument in arguments] == declared
        assert int(stream.handle) == handle
        assert config.block[0] % 32 == 0
    solving = variants.sources("float32", 4, [operation])[1]
    assert solving.name.startswith("solve")
    assert launches[1][2].get_asm_str() == without_driver.ptx_of(hardware.compiled(solving))
