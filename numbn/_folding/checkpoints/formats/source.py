"""The base of weights files and mappings: named arrays whose shapes are known before loading."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...algebra import Array, FoldError

MAX_DEPTH = 64  # of nested mappings, and of HDF5's groups
_MAX_ENTRIES = 1_000_000


class Source(ABC):
    fits_in_memory: ClassVar[bool] = True  # else it is read and written shard by shard
    loads_copies: ClassVar[bool] = False

    def __init__(self) -> None:
        self.outlines: dict[str, Array] = {}  # placeholders with each array's shape
        self.ties: dict[str, str] = {}  # from a tied array to one that shares its memory
        self.labels: dict[str, str] = {}  # the own name of each Keras layer or model, by its path

    @abstractmethod
    def load(self, key: str) -> Array:
        """Return the array itself, which the caller may change only if this `loads_copies`."""


def outline(shape: Sequence[int]) -> Array:
    """Return an array of `shape` that takes no memory."""
    return np.broadcast_to(np.False_, shape)


def check_entries(count: int) -> None:
    if count > _MAX_ENTRIES:
        raise FoldError(f"it has more entries than the limit of {_MAX_ENTRIES:,}")


def ties_in_memory(arrays: Mapping[str, Array]) -> dict[str, str]:
    """Return, for each array whose memory overlaps that of another, the key of one such other."""
    spans = sorted((*byte_bounds(array), key) for key, array in arrays.items() if array.size)
    ties = {}
    reach, reacher = 0, ""
    for start, end, key in spans:
        if start < reach:
            ties[key], ties[reacher] = reacher, key
        if end > reach:
            reach, reacher = end, key
    return ties
