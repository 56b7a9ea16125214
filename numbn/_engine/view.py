"""Seeing an array of any rank and memory order as (outer, channels, inner)."""

import math
from typing import NamedTuple

Axes = tuple[int, ...]


class View(NamedTuple):
    sizes: tuple[int, int, int]  # outer, channels and inner
    order: Axes  # the outer axes, then the channel axes, then the inner ones
    outer_axes: int  # how many of those are outer
    channel_axes: Axes  # in ascending order
    channel_order: Axes  # the axes of a per-channel array, from the slowest to the fastest

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many values a channel has."""
        return self.sizes[0] * self.sizes[2]


def view_of(shape: tuple[int, ...], order: Axes, channel_axes: Axes) -> View:
    """The view that moves as few axes as possible, of an array whose axes lie in `order`.

    A channel axis of size 1 lies anywhere, so it does not count in where the channels lie.
    """
    if len(channel_axes) == 1 and (channels := shape[channel_axes[0]]) > 1:  # the usual case
        place, outer, inner = order.index(channel_axes[0]), 1, 1
        for axis in order[:place]:
            outer *= shape[axis]
        for axis in order[place + 1 :]:
            inner *= shape[axis]
        return tuple.__new__(View, ((outer, channels, inner), order, place, channel_axes, (0,)))

    kept = [axis for axis in order if axis in channel_axes]
    last = max([order.index(axis) for axis in kept if shape[axis] > 1], default=0)
    before, after = ([a for a in part if a not in kept] for part in (order[:last], order[last:]))
    outer, channels, inner = (math.prod([shape[a] for a in part]) for part in (before, kept, after))
    channel_order = tuple(map(channel_axes.index, kept))
    arranged = (*before, *kept, *after)
    return View((outer, channels, inner), arranged, len(before), channel_axes, channel_order)
