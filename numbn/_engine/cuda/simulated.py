"""Twins of `intrinsics` and `hardware`, for NUMBA_ENABLE_CUDASIM=1.

Device memory is host memory here. Numbers are NumPy scalars, so they round as a GPU's do.
"""

import contextlib
import ctypes
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import types

from ..._common import float_types
from ..maths import Reals, Routine
from .signatures import STORAGE, Source, leaves
from .tiling import Limits

# Each simulated thread is a Python thread, so warps, blocks and grids are scaled down.
WARP = 4
LIMITS = Limits(warp=WARP, threads=8, blocks=4, rows=4)

_DTYPES = {storage: float_types.named(name) for name, storage in STORAGE.items()}
_DTYPES[types.uint8] = np.dtype(np.uint8)
_one_launch_at_a_time = threading.RLock()
_warps: list[threading.Barrier] = []  # those of the block that is running
_offered: dict[int, Any] = {}  # what each of its threads is shuffling
_PATIENCE = 60  # seconds; a warp that takes longer to meet at a shuffle has diverged


class Pointer:
    def __init__(self, address: int, dtype: np.dtype[Any]) -> None:
        self.address, self.dtype = address, dtype

    def elements(self, index: int, count: int) -> np.ndarray:
        """The memory of one access, which a GPU needs aligned to its own size."""
        start, size = self.address + index * self.dtype.itemsize, count * self.dtype.itemsize
        if not self.address or start % size:
            raise MemoryError(f"an access of {size} bytes at {start:#x} would fault")
        return np.frombuffer(memoryview((ctypes.c_char * size).from_address(start)), self.dtype)

    def __getitem__(self, index: int) -> Any:
        return self.elements(index, 1)[0]

    def __setitem__(self, index: int, value: Any) -> None:
        self.elements(index, 1)[0] = value


def run(routine: Routine, *groups: Reals) -> Reals:
    """A routine's results, in the widest precision of its arguments."""
    is_single = {type(value) for group in groups for value in group} == {np.float32}
    number = np.float32 if is_single else np.float64
    return tuple(map(number, routine.function(*[tuple(map(number, group)) for group in groups])))


def each(function: Callable[..., Any], common: tuple[Any, ...], *sequences: Any) -> tuple[Any, ...]:
    """`map`, with some leading arguments in common."""
    return tuple([function(*common, *row) for row in zip(*sequences, strict=True)])


def _memberwise(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if type(left) is tuple:
        return each(_memberwise, (function,), left, right)
    return function(left, right)


def plus(left: Any, right: Any) -> Any:
    return _memberwise(operator.add, left, right)


def minus(left: Any, right: Any) -> Any:
    return _memberwise(operator.sub, left, right)


def total(values: tuple[Any, ...]) -> Any:
    half = len(values) // 2
    return plus(total(values[:half]), total(values[half:])) if half else values[0]


divide, pick = divmod, operator.getitem


def load(pointers: tuple[Pointer, ...], indexes: tuple[int, ...], lanes: tuple[int, ...]) -> Any:
    """values[index][lane][pointer], in working precision. Zeros stand in for what a null pointer
    or a negative index would read."""

    def read(index: int, pointer: Pointer) -> Any:
        working = np.promote_types(pointer.dtype, np.float32)
        if index < 0 or not pointer.address:
            return np.zeros(len(lanes), working)
        return pointer.elements(index, len(lanes)).astype(working)

    return tuple(tuple(zip(*each(read, (index,), pointers), strict=True)) for index in indexes)


def store(pointers: tuple[Pointer, ...], index: int, pack: tuple[Any, ...]) -> None:
    """Write pack[lane][pointer], except at a null pointer or a negative index."""
    for pointer, values in zip(pointers, zip(*pack, strict=True), strict=True):
        if index >= 0 and pointer.address:
            working = np.promote_types(pointer.dtype, np.float32)
            pointer.elements(index, len(pack))[:] = np.array(values, working)


def flag(flags: Pointer, index: int) -> bool:
    """Is that byte set? At a negative index none is."""
    return index >= 0 and bool(flags[index])


def views(pointer: Pointer) -> tuple[Pointer, ...]:
    """The same address, as a pointer to each type of STORAGE."""
    return tuple(
        Pointer(pointer.address, dtype) for dtype in map(_DTYPES.__getitem__, STORAGE.values())
    )


def shuffle_down(values: Any, distance: int) -> Any:
    """The values of the thread `distance` further along the warp, or past its end one's own."""
    thread = cuda.threadIdx.x
    warp, lane = divmod(thread, WARP)
    _offered[thread] = values
    _warps[warp].wait()
    theirs = _offered[thread + distance] if lane + distance < WARP else values
    _warps[warp].wait()
    return theirs


def shared_memory() -> Any:
    return cuda.shared.array(0, types.float64)


def barrier() -> None:
    cuda.syncthreads()


def thread_in_block() -> tuple[int, int]:
    return cuda.threadIdx.x, cuda.blockDim.x


def block_in_grid() -> tuple[int, int]:
    return cuda.blockIdx.x, cuda.gridDim.x


# The host's side


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


@functools.cache
def belongings(device: int) -> dict[Any, Any]:
    return {}


def owner_of(array: Any) -> Any:
    return array


def device_of(owner: Any) -> int:
    return 0


def address_of(array: Any) -> int:
    return array.ctypes.data


def handle_of(stream: Any) -> int:
    return id(stream) if stream else 0


def allocator(
    device: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, stream: Any
) -> Callable[[], Any]:
    return lambda: cuda.device_array(shape, dtype, strides=strides, stream=stream)


def to_device(values: np.ndarray) -> Any:
    return cuda.to_device(values)


@contextlib.contextmanager
def using(device: int) -> Iterator[None]:
    with _one_launch_at_a_time:
        yield


def prepare(source: Source, blocks: int, threads: int, shared: int) -> Callable[..., None]:
    def launch(stream: int, numbers: tuple[Any, ...]) -> None:
        flat = iter(each(_typed, (), leaves(source.arguments), numbers))
        typed = each(_nested, (flat,), source.arguments)
        _warps[:] = [threading.Barrier(WARP, timeout=_PATIENCE) for _ in range(threads // WARP)]

        def thread() -> None:
            with np.errstate(all="ignore"):
                source.function(*typed)

        cuda.jit(thread)[blocks, threads, stream, shared]()

    return launch


def _nested(flat: Iterator[Any], kind: Any) -> Any:
    if not isinstance(kind, types.BaseTuple):
        return next(flat)
    members = each(_nested, (flat,), kind)
    return kind.instance_class(*members) if hasattr(kind, "instance_class") else members


def _typed(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.CPointer):
        return Pointer(value, _DTYPES[kind.dtype])
    return _DTYPES[kind].type(value) if isinstance(kind, types.Float) else value
