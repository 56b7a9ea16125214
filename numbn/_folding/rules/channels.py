"""Following the channels of a scaling through the nodes that move them about."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..algebra import Array, FoldError
from .constants import LIMIT
from .roles import Resample, Scaling
from .shapes import Shape, length, with_length

_UNKNOWN = "the shapes around a reshape or concat on the way are unknown"
_SCATTERED = "a node on the way spreads its channels over several axes"
_MIXED = "a node on the way pools, resizes or pads its channels"


@dataclass(frozen=True)
class Channels:
    """Which of a scaling's channels each element of some value belongs to.

    Position j along `axis` belongs to channel `index[j]`. After a reshape there is no axis: then
    the elements, in memory order, go through `index` in runs of length `run`, over and over.
    If there is only one channel, `index` has no dimensions.
    """

    index: Array
    axis: int = -1
    run: int | None = None

    @classmethod
    def of(cls, scaling: Scaling) -> Self:
        if scaling.axis is None or scaling.map.scale.size == 1:
            return cls(np.array(0))
        return cls(np.arange(scaling.map.scale.size), scaling.axis)

    @property
    def uniform(self) -> bool:
        return self.index.ndim == 0

    def pick(self, scaling: Scaling, share: float = 1) -> Scaling:
        """Return `scaling`, with a `share` of its shift, as it applies to these channels' value."""
        picked = scaling.map._take(self.index, share)
        return Scaling(picked, None if self.uniform else self.axis, scaling.dtype)

    def reshaped(self, shape: Shape) -> Self:
        """Leave a value of this `shape` through a reshape."""
        if self.uniform or self.run:
            return self
        inner = [length(shape, axis) for axis in range(self.axis + 1, 0)]
        if not all(inner):
            raise FoldError(_UNKNOWN)
        return replace(self, run=math.prod(filter(None, inner)))

    def rearranged(self, axes: dict[int, int], shape: Shape) -> Self:
        """Leave a value of this `shape` through a node that takes its `axes` elsewhere."""
        if self.uniform:
            return self
        placed = self.placed(shape)
        if placed.axis not in axes:
            raise FoldError(_SCATTERED)
        return replace(placed, axis=axes[placed.axis])

    def after(self, resample: Resample, shape: Shape) -> Self:
        """Go from the input of a `resample`, which has this `shape`, to its output."""
        placed = self.placed(shape)
        if not placed.uniform and placed.axis in resample.axes:
            raise FoldError(_MIXED)
        return replace(placed, axis=placed.axis + sum(a > placed.axis for a in resample.dropped))

    def before(self, resample: Resample, shape: Shape) -> Self:
        """Go from the output of a `resample`, which has this `shape`, to its input."""
        placed = self.placed(shape)
        axis = placed.axis
        for dropped in sorted(resample.dropped, reverse=True):
            axis -= dropped >= axis
        if not placed.uniform and axis in resample.axes:
            raise FoldError(_MIXED)
        return replace(placed, axis=axis)

    def in_terms(self, shape: Shape, terms: list[Shape]) -> list[Self]:
        """Go from a sum of this `shape` to its `terms`."""
        placed = self.placed(shape)
        if not placed.uniform and any(length(t, placed.axis) != placed.index.size for t in terms):
            raise FoldError("a term of a sum on the way may be broadcast over its channels")
        return [placed] * len(terms)

    def split(self, axis: int, shape: Shape, parts: list[Shape]) -> list[Self]:
        """Go from a value of this `shape` to the `parts` that were joined along `axis`."""
        placed = self.placed(shape)
        if placed.uniform or placed.axis != axis:
            return [placed] * len(parts)
        sizes = [length(part, axis) or 0 for part in parts]
        if not all(sizes) or sum(sizes) != placed.index.size:
            raise FoldError(_UNKNOWN)
        indices = np.split(placed.index, np.cumsum(sizes[:-1], dtype=int))
        return [replace(placed, index=index) for index in indices]

    def placed(self, shape: Shape) -> Self:
        """Find the one axis of a value of this `shape` that tells the channels apart."""
        if self.run is None:
            return self
        step, axis = 1, -1
        while (size := length(shape, axis)) and size <= LIMIT:
            if self.run % step:
                raise FoldError(_SCATTERED)
            if step * size % (self.run * self.index.size) == 0:
                positions = np.arange(size) // (self.run // step) % self.index.size
                return type(self)(self.index[positions], axis)
            step, axis = step * size, axis - 1
        raise FoldError(_UNKNOWN)

    def on_layer(self, axis: int, count: int, shape: Shape) -> Self:
        """Place the channels on a layer's `count` channels, which lie along `axis` of `shape`."""
        placed = self.placed(with_length(shape or (None,) * -axis, axis, count))
        if not placed.uniform and placed.axis != axis:
            raise FoldError("its constants vary along another axis than the layer's channels")
        return placed
