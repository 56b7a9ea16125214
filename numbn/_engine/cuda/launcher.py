"""Running work on the caller's stream. After a kernel's first use, nothing here waits for it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..work import Array, Work
from . import copying, driver, tiling, verification
from .schedule import Run, Schedule

Spec = Any  # of an array


class Place(Protocol):
    """An array library on one GPU."""

    index: int  # of the device

    def spec(self, array: Array) -> Spec: ...

    def address(self, array: Array) -> int: ...

    def stream(self) -> int:
        """The handle of the stream to work on now."""

    def workspace(self, nbytes: int) -> Callable[[], Array]:
        """A source of memory that nothing else uses until the stream has run the next launches."""


def widest_pack(work: Work) -> int:
    """The most bytes in one load. A second order or a fused gradient lacks registers for more."""
    operation = work.operation
    is_fused = operation.activation or operation.is_masked or "residual" in operation.inputs
    is_heavy = "ggx" in operation.inputs or (is_fused and "gy" in operation.inputs)
    return tiling.PACK // 2 if is_heavy and work.operands["x"].dtype.itemsize == 2 else tiling.PACK


class Launcher:
    """Runs one piece of work, again and again."""

    def __init__(self, work: Work, place: Place) -> None:
        self._work, self._place, operation = work, place, work.operation
        self._device = driver.using(place.index)
        self._widest = widest_pack(work)
        self._operands = [(each.slot, each.offset) for each in work.operands.values()]
        full_size = *operation.inputs, *operation.outputs
        self._is_full_size = [name in full_size for name in work.operands]
        # For each alignment of the arrays, the launches and the source of their workspace.
        self._ready: dict[int, tuple[Run, Callable[[], Array] | None]] = {}

    def __call__(
        self, arrays: Sequence[Array | None], settings: Sequence[float], skips: Sequence[int] = ()
    ) -> None:
        """`skips` has, for each array, the bytes from its start to where this work lies."""
        address = self._place.address
        addresses = [address(arrays[slot]) + offset for slot, offset in self._operands]
        if skips:
            addresses = [
                at + skips[slot] for at, (slot, _) in zip(addresses, self._operands, strict=True)
            ]
        self.queue(addresses, settings)

    def queue(self, addresses: list[int], settings: Sequence[float]) -> None:
        """Launch on the memory at an address for each of the work's operands."""
        stream = self._place.stream()
        alignment = math.gcd(self._widest, *itertools.compress(addresses, self._is_full_size))
        run, allocate = self._ready.get(alignment) or self._prepare(alignment, stream)

        # The library may switch devices as it allocates, so this comes before the context is set.
        workspace = allocate() if allocate else None
        room = self._place.address(workspace) if allocate else 0
        if self._device.is_current():
            run(stream, addresses, settings, room)
        else:
            with self._device:
                run(stream, addresses, settings, room)

    def _prepare(self, alignment: int, stream: int) -> tuple[Run, Callable[[], Array] | None]:
        with driver.first_use, self._device:
            schedule = Schedule(self._work, alignment)
            verification.check_work(self._work, schedule, stream)
            run, nbytes = schedule.load(), schedule.workspace_bytes
        self._ready[alignment] = run, self._place.workspace(nbytes) if nbytes else None
        return self._ready[alignment]


@functools.lru_cache(maxsize=1024)
def _prepare_copy(
    device: int, stream: int, target: Spec, origin: Spec, is_mask: bool
) -> Callable[[int, int, int], None]:
    to, itemsize = target.dtype.itemsize, origin.dtype.itemsize
    axes = [
        (target.shape[axis], target.strides[axis] // to, origin.strides[axis] // itemsize)
        for axis in reversed(target.order)
    ] or [(1, 0, 0)]
    with driver.first_use:
        verification.check_copy(itemsize, len(axes), is_mask, stream)
        return copying.prepare(axes, itemsize, is_mask)


def rearrange(place: Place, target: Array, origin: Array, mask: Spec = None) -> None:
    """Copy `origin` to `target`, which has the same shape and type. Or, with the spec to read it
    as a `mask`, say of each element whether it is not 0."""
    if 0 not in target.shape:
        stream, specs = place.stream(), (place.spec(target), mask or place.spec(origin))
        device = driver.using(place.index)
        with contextlib.nullcontext() if device.is_current() else device:
            launch = _prepare_copy(place.index, stream, *specs, bool(mask))
            launch(stream, place.address(target), place.address(origin))
