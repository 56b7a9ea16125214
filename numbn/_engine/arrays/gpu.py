"""What the array libraries have in common on a GPU."""

import abc
import math
from collections.abc import Callable

import numpy as np

from ..work import Array, Launch, Work
from .library import FLOAT64, Library, Spec


class Gpu(Library):
    """An array library on one GPU. The defaults suit arrays with NumPy's attributes."""

    is_gpu = True
    index: int  # of the device

    @abc.abstractmethod
    def stream(self) -> int:
        """The handle of the stream to work on now."""

    def spec(self, array: Array) -> Spec:
        return Spec(tuple(array.shape), tuple(array.strides), array.dtype)

    def workspace(self, nbytes: int) -> Callable[[], Array]:
        """PyTorch and CuPy pool their memory by stream, so what one call frees is safe to reuse."""
        return self.allocator((nbytes // 8 + 1,), (0,), FLOAT64)

    def copy(self, target: Array, source: Array) -> None:
        from .. import cuda

        cuda.rearrange(self, target, source)

    def copy_mask(self, target: Array, mask: Array, view: Spec) -> None:
        from .. import cuda

        cuda.rearrange(self, target, mask, view)

    def launcher(self, work: Work) -> Launch:
        from .. import cuda

        return cuda.Launcher(work, self)

    def check_alignment(self, name: str, array: Array) -> None:
        """A misaligned access is a fault on a GPU, and one that ruins the whole process."""
        dtype: np.dtype = array.dtype
        if math.gcd(self.address(array), *array.strides) % (dtype.itemsize or 1):
            raise ValueError(f"{name}'s elements are not aligned to their size; pass a copy")
