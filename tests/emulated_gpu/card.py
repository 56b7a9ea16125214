"""What happens behind the driver when a kernel is launched: its PTX is found, and executed."""

import contextlib
import functools
import sys
import threading
from collections import Counter, deque
from typing import NamedTuple

from . import driver, ptx

_NOT_SUPPORTED = 801
_libraries = {}  # Numba's, by their kernels' names
_one_at_a_time = threading.Lock()
_records = []  # the lists that `launches` is filling

# Recent ranges of the host's memory that count as the device's. See torch.py.
lent = deque(maxlen=64)


class Launch(NamedTuple):
    name: str
    executed: Counter  # how many threads executed each opcode
    blocks: int
    threads: int
    device: int
    target: int  # as 90 for sm_90
    stream: int
    parameters: list[int]


def connect():
    """The driver is given machine code, so the PTX is noted where Numba assembles it."""
    from numba.cuda.codegen import CUDACodeLibrary

    assemble = CUDACodeLibrary.get_cubin

    def noting(library, cc=None):
        _libraries[library._entry_name] = library
        return assemble(library, cc)

    CUDACodeLibrary.get_cubin = noting
    driver.watch("launch", _on_launch)


def ptx_of(library, target):
    return library.get_asm_str((*divmod(target, 10), "a" * (target >= 90)))


@functools.cache
def kernel_of(library, target):
    return ptx.Kernel(ptx_of(library, target))


def _allocations(parameters, device):
    blocks = filter(None, map(driver.block_at, parameters))
    own = {(block.start, block.size) for block in blocks if block.device == device}
    return own | {(at, size) for at, size in [*lent] if any(0 <= p - at < size for p in parameters)}


def _execute(launch):
    if (*launch.grid[1:], *launch.block[1:]) != (1, 1, 1, 1):
        raise NotImplementedError("the emulator has only grids and blocks of one dimension")
    name, blocks, threads = launch.name.decode(), launch.grid[0], launch.block[0]
    kernel = kernel_of(_libraries[name], launch.target)
    parameters = kernel.read_parameters(launch.parameters)
    before = kernel.executed() if _records else None
    kernel.run(blocks, threads, launch.shared, parameters, _allocations(parameters, launch.device))
    where = launch.device, launch.target, launch.stream
    for record in _records:
        record.append(Launch(name, kernel.executed() - before, blocks, threads, *where, parameters))


def _on_launch(pointer):
    """No exception can pass through the driver. It is printed, and the launch gets an error."""
    try:
        with _one_at_a_time:
            _execute(pointer.contents)
    except Exception as error:
        print(f"emulated GPU: {error!r}, in {pointer.contents.name.decode()}", file=sys.stderr)
        return getattr(error, "status", _NOT_SUPPORTED)
    return 0


@contextlib.contextmanager
def launches():
    """A list of the launches that are made meanwhile."""
    _records.append([])
    try:
        yield _records[-1]
    finally:
        _records.pop()
