"""Letting some blocks of a grid wait for others, so that one launch can both solve and map.

A GPU starts blocks in any order, and a block that waits for one that has not started might wait for
ever. So a block's job follows from a ticket that it draws when it starts, and it only ever waits
for lower tickets. Those belong to blocks that are running and wait for nobody.

The two counters lie in the call's workspace. Whatever is queued before the launch sets them to 0.
"""

import numpy as np

from . import intrinsics as gpu
from .intrinsics import device_function
from .signatures import Pointer

NBYTES = 256
_DRAWN, _FINISHED = 0, 32  # in different cache lines, so that polling one does not slow the other


@device_function
def reset(counters: Pointer) -> None:
    """Clear the counters for the next launch."""
    if gpu.block_in_grid()[0] == 0 and gpu.thread_in_block()[0] == 0:
        counters[_DRAWN] = counters[_FINISHED] = 0


@device_function
def draw(counters: Pointer) -> int:
    """The block's ticket, which passes through the first 8 bytes of shared memory."""
    if gpu.thread_in_block()[0] == 0:
        gpu.put_shared(0, 0, (np.int64(gpu.increment(counters, _DRAWN)),))
    gpu.barrier()
    return gpu.get_shared(0, 0, (np.int64(0),))[0]


@device_function
def finish(counters: Pointer) -> None:
    """Make what this block has written visible to the blocks that wait for it."""
    gpu.barrier()
    if gpu.thread_in_block()[0] == 0:
        gpu.fence()
        gpu.increment(counters, _FINISHED)


@device_function
def wait_for(counters: Pointer, blocks: int) -> None:
    if gpu.thread_in_block()[0] == 0:
        while gpu.poll(counters, _FINISHED) < blocks:
            pass
        gpu.fence()
    gpu.barrier()
