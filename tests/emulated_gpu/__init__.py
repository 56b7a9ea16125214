"""An emulated NVIDIA GPU, which executes compiled kernels on the CPU. It needs Linux and gcc 12.

    python -m tests.emulated_gpu [--sm 80] SCRIPT [ARGS]
    python -m tests.emulated_gpu -m pytest tests/engine

The real numba-cuda compiles and assembles each kernel, and talks to a stand-in for the driver
(driver.c), whose device memory is the host's. A launch interprets the kernel's PTX in warps of 32
threads (card.py, ptx.py, machine.c, opcodes.c). It fails with a CUDA error, and says why, at:

- an access that is misaligned, or outside the allocations that the kernel's parameters point into;
- a barrier or a shuffle that some threads skip, or a race in shared memory;
- an instruction that the emulator does not know.

New memory holds NaN, and the blocks of a grid run in another order at each launch. But they run one
at a time, and every launch ends before the next begins. So the emulator shows nothing of speed, of
races between blocks or streams, or of the machine code that the assembler makes.

Numba's device arrays work as they are. cupy.py and torch.py stand in for those libraries' GPUs.
"""

import functools
import os

from . import card, driver

VARIABLE = "NUMBN_EMULATED_GPU"  # the first device's architecture, as 90 for sm_90


@functools.cache
def install(architecture):
    """Give this process two emulated GPUs, before it uses CUDA. The second is of another kind."""
    os.environ.update({VARIABLE: str(architecture), "NUMBA_CUDA_DRIVER": str(driver.built())})
    driver.set_capabilities(architecture, 90 if architecture == 80 else 80)
    card.connect()
