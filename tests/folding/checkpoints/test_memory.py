"""The memory that a command takes beyond the interpreter's own, as a multiple of the model."""

import sys

import numpy as np
import pytest

from ...processes import ROOT, run_python
from .models import INDEX, save, save_shards

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

WIDTH, LAYERS = 1024, 16
SIZE = 4 * WIDTH**2 * LAYERS
PAIRS = "--eps 1e-5 --pair fc*:bn*"
PRELUDE = """
import re, resource
from numbn._cli import main
def used(what):
    return 1024 * int(re.search(what + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.fixture(scope="module")
def arrays():
    layer = {"fc{}.weight": (WIDTH, WIDTH), "bn{}.running_mean": WIDTH, "bn{}.running_var": WIDTH}
    return {
        key.format(number): np.ones(shape, np.float32)
        for number in range(LAYERS)
        for key, shape in layer.items()
    }


def peak(folder, command, imports=""):
    code = f"""{imports}{PRELUDE}
before = used("VmRSS")
assert main({command.split()}) == 0
print(used("VmHWM") - before)"""
    return int(run_python(code, folder, PYTHONPATH=str(ROOT)).split()[-1]) / SIZE


@pytest.mark.parametrize(
    ("suffix", "package"),
    [
        ("safetensors", "numpy"),
        ("npz", "numpy"),
        ("h5", "h5py"),
        pytest.param("pt", "torch", marks=pytest.mark.huge),
    ],
)
def test_a_plan_reads_no_numbers(arrays, suffix, package, tmp_path):
    save(tmp_path / f"model.{suffix}", arrays)
    assert peak(tmp_path, f"plan model.{suffix} --eps 0", f"import {package}") < 0.2


def test_a_plan_keeps_no_numbers_of_a_file_without_an_index(arrays, tmp_path):
    save(tmp_path / "model.msgpack", arrays)
    assert peak(tmp_path, "plan model.msgpack --eps 0", "import msgpack") < 0.5


def test_safetensors_fold_in_one_copy(arrays, tmp_path):
    save(tmp_path / "model.safetensors", arrays)
    assert peak(tmp_path, f"fold model.safetensors -o out.safetensors {PAIRS}") < 1.5


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_so_does_a_file_of_one_weight(dtype, tmp_path):
    weight = np.ones((WIDTH, SIZE // WIDTH // np.dtype(dtype).itemsize), dtype)
    norm = {"bn.running_mean": np.ones(WIDTH), "bn.running_var": np.ones(WIDTH)}
    save(tmp_path / "model.safetensors", {"fc.weight": weight} | norm)
    assert peak(tmp_path, f"fold model.safetensors -o out.safetensors {PAIRS}") < 1.5


def test_shards_fold_one_at_a_time(arrays, tmp_path):
    save_shards(tmp_path / "in", arrays, [number % 8 for number in range(len(arrays))])
    command = f"fold in/{INDEX} -o out.json {PAIRS}"
    assert peak(tmp_path, command) < 3 / 8


def test_too_little_address_space_is_reported(arrays, tmp_path):
    source = save(tmp_path / "model.safetensors", arrays)
    command = f"fold {source} -o {tmp_path}/out.safetensors --force {PAIRS}".split()
    code = f"""{PRELUDE}
import sys
sys.stderr, start = sys.stdout, used("VmSize")
for share in (0.5, 1.5):
    resource.setrlimit(resource.RLIMIT_AS, (start + int(share * {SIZE}), -1))
    print("status", main({command}))"""
    lines = [line for line in run_python(code).splitlines() if line.startswith(("status", "numbn"))]
    assert lines == ["numbn: there is not enough memory", "status 1", "status 0"]
