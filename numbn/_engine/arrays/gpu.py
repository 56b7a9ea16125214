"""What the array libraries have in common on a GPU."""

import abc
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..maths import Operation
from ..view import View
from ..work import MOST_SETTINGS, Array, Operand, Work
from .library import FLOAT64, Library, Spec

if TYPE_CHECKING:
    from ..cuda import Launcher

Sizes = tuple[int, int, int]

_launchers: dict[Hashable, "Launcher"] = {}
_MOST_LAUNCHERS = 4096
_UNSET = (0.0,) * MOST_SETTINGS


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
        return functools.partial(self.empty, (nbytes // 8 + 1,), (0,), FLOAT64)

    def copy(self, target: Array, source: Array) -> None:
        from .. import cuda

        cuda.rearrange(self, target, source)

    def copy_mask(self, target: Array, mask: Array, view: Spec) -> None:
        from .. import cuda

        cuda.rearrange(self, target, mask, view)

    def launch(
        self,
        operation: Operation,
        view: View,
        arrays: Mapping[str, Array],
        number: Any,
        settings: tuple[float, ...],
        may_have_gaps: bool = False,
    ) -> None:
        """Each ghost batch is a launch of its own, further on in the arrays."""
        (outer, channels, inner), (ghosts, rows) = view.sizes, view.ghosts
        if not channels:
            return
        values, settings = (*arrays.values(),), (settings + _UNSET)[:MOST_SETTINGS]
        if ghosts == 1:
            self._launcher(operation, view.sizes, arrays)(values, settings)
            return
        full_size = dict.fromkeys((*operation.inputs, *operation.outputs), rows * channels * inner)
        sizes = full_size | dict.fromkeys(operation.per_ghost, channels) | {"mask": rows * inner}
        steps = [
            sizes.get(name, 0) * self.spec(array).dtype.itemsize for name, array in arrays.items()
        ]
        for ghost in range(ghosts):
            own = rows if ghost < ghosts - 1 else outer - ghost * rows
            launcher = self._launcher(operation, (own, channels, inner), arrays)
            launcher(values, settings, [ghost * step for step in steps])

    def launch_described(
        self,
        operation: Operation,
        element: Any,
        number: Any,
        shape: tuple[int, ...],
        operands: Mapping[str, Any],
        settings: tuple[float, ...],
        _: object = None,
    ) -> None:
        """`cpu.launch` on this GPU, for operands that each start with an address, and no ghosts."""
        names = [name for name in operation.operands if operands[name]]
        key = self, operation, element, number, shape, *names
        if (launcher := _launchers.get(key)) is None:
            types = element, number, FLOAT64  # by role
            own = {name: Operand(0, types[operation.roles[name]]) for name in names}
            work = Work(operation, shape[0], shape[1], shape[2], own, operation.all_settings)
            launcher = self._remember(key, work)
        launcher.queue([operands[name][0] for name in names], (settings + _UNSET)[:MOST_SETTINGS])

    def _launcher(
        self, operation: Operation, sizes: Sizes, arrays: Mapping[str, Array]
    ) -> "Launcher":
        key = self, operation, sizes, *arrays, *[array.dtype for array in arrays.values()]
        return _launchers.get(key) or self._remember(key, self._work(operation, sizes, arrays))

    def _remember(self, key: Hashable, work: Work) -> "Launcher":
        """A launch's grid takes longer to work out than to run, so recent ones are remembered."""
        from .. import cuda

        if len(_launchers) >= _MOST_LAUNCHERS:
            _launchers.clear()
        launcher = _launchers[key] = cuda.Launcher(work, self)
        return launcher

    def _work(self, operation: Operation, sizes: Sizes, arrays: Mapping[str, Array]) -> Work:
        operands, used = {}, (*operation.given, *operation.results)
        for slot, (name, array) in enumerate(arrays.items()):
            if name == "stats":
                for row, own in enumerate(operation.stats):
                    if own in used:
                        operands[own] = Operand(slot, FLOAT64, 8 * row * sizes[1])
            elif name != "out":
                operands[name] = Operand(slot, self.spec(array).dtype)
        return Work(operation, *sizes, operands, operation.all_settings)

    def check_alignment(self, name: str, array: Array) -> None:
        """A misaligned access is a fault on a GPU, and one that ruins the whole process."""
        dtype: np.dtype = array.dtype
        if math.gcd(self.address(array), *array.strides) % (dtype.itemsize or 1):
            raise ValueError(f"{name}'s elements are not aligned to their size; pass a copy")
