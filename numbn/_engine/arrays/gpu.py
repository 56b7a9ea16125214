"""What the array libraries have in common on a GPU."""

import abc
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ..work import Array, Launch, Work
from .library import FLOAT64, Library, Spec

# For some arrays' layouts: each of the others, and the distances at which the first would meet it.
_spans: dict[Hashable, list[tuple[int, int, int]]] = {}
_MOST_SPANS = 4096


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

    def overlapping(self, array: Array, others: Sequence[Array | None]) -> list[int]:
        """This runs in every call that writes, so the arrays' spans are found once."""
        arrays, address = (array, *others), self.address
        if (spans := _spans.get(key := (type(self), self.key(arrays)))) is None:
            if len(_spans) >= _MOST_SPANS:
                _spans.clear()
            found = [range(0) if a is None else self.spec(a).span(0) for a in arrays]
            spans = _spans[key] = [
                (at, span.start - found[0].stop, span.stop - found[0].start)
                for at, span in enumerate(found[1:])
                if span and found[0]
            ]
        own = address(array)
        return [at for at, low, high in spans if low < own - address(others[at]) < high]

    def check_alignment(self, name: str, array: Array) -> None:
        """A misaligned access is a fault on a GPU, and one that ruins the whole process."""
        dtype: np.dtype = array.dtype
        if math.gcd(self.address(array), *array.strides) % (dtype.itemsize or 1):
            raise ValueError(f"{name}'s elements are not aligned to their size; pass a copy")
