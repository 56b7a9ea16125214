"""The records of the steps that both layouts have. Python fills each field with a `steps.Member`,
and the annotation says what the step finds there."""

from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from .chunks import Census, Sweep
from .vectors import Vectors

_T = TypeVar("_T")


class Pointer(Generic[_T]):
    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> _T: ...

        def __setitem__(self, index: int, value: _T) -> None: ...


Routine = Any  # for `steps.run`
Streams = Any  # see `streams`
Table = Any  # see `tables`
Parameters = Any


class Reducing(NamedTuple):
    prepare: Routine
    terms: Routine
    streams: Streams
    gauges: Table  # what `prepare` takes for each channel, or for each column
    settings: Vectors
    sums: Table  # for each column
    spread: int  # the columns of one channel
    sweeps: Pointer[Sweep]
    inner: int


class Gathering(NamedTuple):
    sums: Table  # for each column
    pivots: Table  # empty, unless they are the chunk's own
    census: Pointer[Census]
    totals: Table  # room for the sums of each channel
    partials: Table  # the chunk's count, pivot and sums
    inner: int
    repeats: int


class Mapping(NamedTuple):
    function: Routine
    streams: Streams
    coefficients: Table  # for each channel, or for each column
    settings: Vectors
    sweeps: Pointer[Sweep]
    inner: int
