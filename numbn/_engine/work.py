"""What a call hands to the CUDA back end."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .maths import Names, Operation, Precision, Routines, absent_value, precision_for, routines_of

Array = Any  # an array of any library

MOST_SETTINGS = 9  # a launch always gets this many


class Operand(NamedTuple):
    slot: int  # which of a launch's arrays it lies in
    dtype: np.dtype[Any]
    offset: int = 0  # bytes into that array


class Work(NamedTuple):
    """An operation on (outer, channels, inner) arrays. A mask has bytes, (outer, 1, inner)."""

    operation: Operation
    outer: int
    channels: int
    inner: int
    operands: Mapping[str, Operand]  # by name, without those that are absent
    settings: Names  # in the order of a launch's

    @property
    def element(self) -> str:
        """The type of all the full-size arrays."""
        return self.operands["x"].dtype.name

    @property
    def working(self) -> Precision:
        return precision_for(self.element)

    @property
    def routines(self) -> Routines:
        return routines_of(self.operation, self.working)

    def kind_of(self, name: str) -> str | float:
        """The type of a per-channel array, or if it is absent the number that it stands for."""
        return self.operands[name].dtype.name if name in self.operands else absent_value(name)
