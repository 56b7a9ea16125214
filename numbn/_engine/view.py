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
    ghosts: tuple[int, int]  # how many there are, and the rows of each but the last

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many values a channel has."""
        return self.sizes[0] * self.sizes[2]


def view_of(shape: tuple[int, ...], order: Axes, channel_axes: Axes, outer_axes: int = 0) -> View:
    """The view that moves as few axes as possible, of an array whose axes lie in `order`.

    A channel axis of size 1 lies anywhere, so it does not count in where the channels lie. The
    first `outer_axes` of the order are outer ones in any case.
    """
    if len(channel_axes) == 1 and (channels := shape[channel_axes[0]]) > 1:  # the usual case
        place, outer, inner = order.index(channel_axes[0]), 1, 1
        for axis in order[:place]:
            outer *= shape[axis]
        for axis in order[place + 1 :]:
            inner *= shape[axis]
        sizes = outer, channels, inner
        return tuple.__new__(View, (sizes, order, place, channel_axes, (0,), (1, outer)))

    kept = [axis for axis in order if axis in channel_axes]
    last = max([order.index(axis) for axis in kept if shape[axis] > 1], default=outer_axes)
    before, after = ([a for a in part if a not in kept] for part in (order[:last], order[last:]))
    outer, channels, inner = (math.prod([shape[a] for a in part]) for part in (before, kept, after))
    channel_order = tuple(map(channel_axes.index, kept))
    arranged = (*before, *kept, *after)
    sizes = outer, channels, inner
    return View(sizes, arranged, len(before), channel_axes, channel_order, (1, outer))


def ghost_count(samples: int, ghost: int, values: int) -> int:
    """How many ghost batches some samples make, each of which has `values` in a channel.

    A last ghost of one value joins the one before it.
    """
    count = max(-(-samples // ghost), 1)
    return count - (count > 1 and (samples - (count - 1) * ghost) * values == 1)


def ghosts_of(samples: int, ghost: int, outer: int, inner: int) -> tuple[int, int]:
    """`View.ghosts`, where the samples are the slowest of the outer axes."""
    rows = outer // max(samples, 1)
    return ghost_count(samples, ghost, rows * inner), min(ghost * rows, outer)


def ghost_view(shape: tuple[int, ...], order: Axes, channel_axes: Axes, ghost: int) -> View:
    """The view in which each run of `ghost` indices of axis 0 is a run of rows."""
    if not shape or 0 in channel_axes:
        raise ValueError("ghost cuts x along axis 0, which therefore cannot be a channel axis")
    view = view_of(shape, (0, *[axis for axis in order if axis]), channel_axes, 1)
    outer, _, inner = view.sizes
    return view._replace(ghosts=ghosts_of(shape[0], ghost, outer, inner))
