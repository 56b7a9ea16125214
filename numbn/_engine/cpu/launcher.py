"""Running some work, on as many threads as it is worth."""

import array
import functools
from collections.abc import Callable

import numba

from ..work import Array, Work
from . import ndarrays, threads
from .scheduling import schedule


class Launcher:
    """Runs one piece of work, again and again. A small batch takes less time than these lines.

    Args:
        address: Where an array's data is. Without it, compiled code asks NumPy's arrays itself.
        thread_count: How many threads to use. By default that is Numba's setting.
    """

    def __init__(
        self,
        work: Work,
        address: Callable[[Array], int] | None = None,
        thread_count: Callable[[], int] | None = None,
    ) -> None:
        self._address, self._thread_count = address, thread_count
        self._on = functools.cache(
            functools.partial(schedule, work, 0 if address else ndarrays.DATA)
        )

        operation = work.operation
        passes = 2 if operation.reduction and operation.outputs else 1
        streams = passes * sum(name in work.operands for name in operation.inputs)
        streams += len(operation.outputs)
        self._traffic = work.outer * work.channels * work.inner * streams
        is_small = self._traffic < 2 * threads.GRAIN or numba.config.NUMBA_NUM_THREADS == 1
        self._run = self._on() if is_small else self._share

    def launch(self, arrays: tuple[Array, ...], settings: tuple[float, ...]) -> None:
        if address := self._address:
            addresses = array.array("q", [0 if each is None else address(each) for each in arrays])
            handles = addresses.buffer_info()[0]
        else:
            handles = id(arrays) + ndarrays.ITEMS
        if not self._run(handles, settings):
            raise MemoryError("there is no room for numbn's workspace")

    def _share(self, handles: int, settings: tuple[float, ...]) -> bool:
        wanted = self._thread_count() if self._thread_count else 0
        return threads.share(self._on, self._traffic, wanted, handles, settings)
