"""Test and time numbn on this machine's NVIDIA GPU, and write a report that can be sent on.

It runs from a clone and needs no network. Each part ends within five minutes, and adds its output
to the report line by line. The parts are listed with the most telling first, and by default all of
them run. The exit status is 1 if a part failed or ran out of time.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[1]
_SECONDS, _GRACE = 270, 20  # until a part is interrupted, and from then until it is killed
_PACKAGES = "numba", "numba-cuda", "cuda-bindings", "cuda-core", "numpy", "torch"

_PYTEST = sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
_TABLE = sys.executable, "-m", "benchmarks.gpu_tables"
_CUDA = "tests/engine/cuda"
_KERNELS = f"{_CUDA}/test_kernels.py", "tests/engine/test_hard_cases.py"
_PYTORCH = f"{_CUDA}/test_pytorch.py", f"{_CUDA}/test_hardware.py", "tests/torch/test_layers.py"


class Part(NamedTuple):
    purpose: str
    command: tuple[str, ...]


def _tests(*arguments: str) -> tuple[str, ...]:
    """Compiling and the NumPy reference take most of the time, so the tests use many cores."""
    workers = ("-n", str(min(os.cpu_count() or 1, 16))) if importlib.util.find_spec("xdist") else ()
    return *_PYTEST, *workers, *arguments


def _sanitized(tool: str) -> tuple[str, ...]:
    sanitizer = shutil.which("compute-sanitizer") or os.path.expandvars(
        "$CUDA_HOME/bin/compute-sanitizer"
    )
    tests = _KERNELS[0], "-k", "gpu_numba and (several_blocks or beyond_float32)"
    return sanitizer, "--tool", tool, "--error-exitcode", "1", *_PYTEST, *tests


PARTS = {
    "kernels": Part("every layout, and the hard cases", _tests(*_KERNELS, "-k", "gpu_numba")),
    "pytorch": Part(
        "numbn.torch's tests, streams and graph capture",
        _tests(*_PYTORCH, "-k", "cuda or gpu"),
    ),
    "speed": Part("the operations beside PyTorch's", (*_TABLE, "plain", "float32", "bfloat16")),
    "model": Part("a ResNet-18 step", (*_TABLE, "model", "bfloat16", "float32")),
    "memcheck": Part("compute-sanitizer on memory", _sanitized("memcheck")),
    "racecheck": Part("compute-sanitizer on shared memory", _sanitized("racecheck")),
    "fusions": Part(
        "every activation and mask", _tests("tests/engine/test_fusion.py", "-k", "gpu_numba")
    ),
    "libraries": Part(
        "the operations and the layer, on each array library",
        _tests("tests/engine/test_operations.py", "tests/engine/test_layer.py", "-k", "gpu_"),
    ),
    "fused-speed": Part("fused norms beside torch.compile", (*_TABLE, "fused", "bfloat16")),
    "float16-speed": Part("float16, where PyTorch uses cuDNN", (*_TABLE, "plain", "float16")),
}


def run(command: tuple[str, ...], write: Callable[[str], None]) -> str:
    """Pass on each line that a command prints, and return how it ended."""
    try:
        process = subprocess.Popen(
            command,
            cwd=_ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # so that its workers can be stopped with it
        )
    except OSError as error:
        return f"could not start: {error}"

    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    # When pytest is interrupted, it still prints the failures so far.
    interrupt = threading.Timer(_SECONDS, send, [signal.SIGINT])
    kill = threading.Timer(_SECONDS + _GRACE, send, [signal.SIGKILL])
    start = time.monotonic()
    try:
        interrupt.start()
        kill.start()
        for line in process.stdout or ():
            write(line)
        status = process.wait()
    finally:
        interrupt.cancel()
        kill.cancel()
        send(signal.SIGKILL)
    if time.monotonic() - start >= _SECONDS:
        return "ran out of time"
    return f"failed with status {status}" if status else "passed"


def describe_machine() -> str:
    query = "nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"
    cards = subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()
    versions = {each.name: each.version for each in importlib.metadata.distributions()}
    packages = ", ".join(f"{name} {versions.get(name, 'missing')}" for name in _PACKAGES)
    return f"# numbn on {cards}\n\nPython {sys.version.split()[0]}, {packages}\n"


def main() -> int:
    listing = "\n".join(f"  {name:15}{part.purpose}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS))
    parser.add_argument("--report", type=Path, default="gpu-report.md", help="a file to add to")
    options = parser.parse_args()
    if unknown := set(options.parts).difference(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    try:
        machine = describe_machine()
    except (OSError, subprocess.CalledProcessError) as error:
        parser.error(f"this needs an NVIDIA GPU, and nvidia-smi finds none: {error}")

    options.report.parent.mkdir(parents=True, exist_ok=True)
    with options.report.open("a", encoding="utf-8") as report:

        def write(text: str) -> None:
            for file in (sys.stdout, report):
                print(text, end="", file=file, flush=True)

        write(machine)
        outcomes = []
        for name in options.parts:
            write(f"\n## {name}: {PARTS[name].purpose}\n\n```text\n")
            outcomes.append(run(PARTS[name].command, write))
            write(f"```\n\n{name} {outcomes[-1]}\n")
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
