"""Whether the CUDA kernels can serve a call. This module needs neither numba-cuda nor a GPU."""

import functools

# The bytes of x below which a PyTorch layer leaves a call on a GPU to PyTorch. Forward and backward
# move 8 tensors, which at this size and 1 TB/s takes as long as Python takes to queue them. It is
# an estimate, and has not been measured on a card.
SMALLEST_WORTHWHILE = 8 << 20


class GpuKernelError(RuntimeError):
    """A CUDA kernel could not be compiled, or did not pass the check at its first use.

    It is raised before the call's results are written, so the call can be made in another way.
    """


@functools.cache
def why_unavailable() -> str | None:
    """The reason why no CUDA kernel can run in this process, or None if they can."""
    try:
        from .cuda import driver

        driver.device_count()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None
