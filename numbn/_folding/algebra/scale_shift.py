"""The per-channel scale and shift that a batch norm computes at inference."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .errors import FoldError
from .floats import Array


class ScaleShift:
    """The per-channel map `scale·x + shift`.

    `scale` and `shift` are read-only float64 arrays of one shape, the channel shape. Either may be
    given as a single number.

    >>> norm = ScaleShift.from_batch_norm([2.0], [1.0], [3.0], [16.0], eps=0)
    >>> norm.scale, norm.shift
    (array([0.5]), array([-0.5]))
    """

    __module__ = "numbn.fold"

    __slots__ = ("_deviation", "_mean", "scale", "shift")

    def __init__(self, scale: ArrayLike, shift: ArrayLike) -> None:
        self.scale, self.shift = _per_channel(scale=scale, shift=shift)
        self._set_statistics(np.nan, np.nan)

    @classmethod
    def from_batch_norm(
        cls,
        gamma: ArrayLike | None,
        beta: ArrayLike | None,
        mean: ArrayLike,
        var: ArrayLike,
        *,
        eps: float,
    ) -> Self:
        """Return the map that a batch norm applies at inference. Gamma and beta may be None.

        For statistics with eps already inside, such as Blocks' `population_stdev`, pass
        `var=stdev**2` and `eps=0`.
        """
        if not 0 <= eps < np.inf:
            raise FoldError(f"eps must be finite and not negative, got {eps}")
        gamma, beta, mean, var = _per_channel(
            gamma=1 if gamma is None else gamma,
            beta=0 if beta is None else beta,
            mean=mean,
            var=var,
        )
        if count := np.count_nonzero(var + eps <= 0):
            raise FoldError(f"var + eps is not positive in {count} of {var.size} channels")
        with np.errstate(all="ignore"):  # the constructor refuses an overflow
            scale = gamma / np.sqrt(var + eps)
            norm = cls(scale, beta - scale * mean)
        norm._set_statistics(mean, np.sqrt(np.maximum(var, 0)))
        return norm

    def then(self, other: "ScaleShift") -> "ScaleShift":
        """Return the one map that does this and then `other`."""
        _per_channel(first=self.scale, second=other.scale)
        with np.errstate(all="ignore"):
            both = ScaleShift(other.scale * self.scale, other.scale * self.shift + other.shift)
            if self._has_statistics:
                both._set_statistics(self._mean, self._deviation)
            else:  # work back from what the other one has seen
                mean = (other._mean - self.shift) / self.scale
                both._set_statistics(mean, other._deviation / np.abs(self.scale))
        return both

    def _take(self, channels: Array, share: float = 1) -> "ScaleShift":
        """Return the map of the channels at these flat indices, with a `share` of their shift."""
        taken = ScaleShift(self.scale.ravel()[channels], share * self.shift.ravel()[channels])
        taken._set_statistics(self._mean.ravel()[channels], self._deviation.ravel()[channels])
        return taken

    def _set_statistics(self, mean: ArrayLike, deviation: ArrayLike) -> None:
        """Note the mean and the standard deviation of x. They are NaN if nothing tells them."""
        self._mean: Array = np.broadcast_to(mean, self.scale.shape)
        self._deviation: Array = np.broadcast_to(deviation, self.scale.shape)

    @property
    def _has_statistics(self) -> bool:
        return bool(np.isfinite([self._mean, self._deviation]).all())

    @property
    def _input_size(self) -> Array | None:
        """The root mean square of x, if the statistics tell it."""
        return np.hypot(self._mean, self._deviation) if self._has_statistics else None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        _, slots = state
        self.scale, self.shift = slots["scale"], slots["shift"]
        size = slots.get("_input_size")  # all that numbn 0.1 kept of the statistics
        deviation = slots.get("_deviation", np.nan if size is None else size)
        self._set_statistics(slots.get("_mean", 0.0), deviation)

    def __repr__(self) -> str:
        return f"ScaleShift(scale={self.scale!r}, shift={self.shift!r})"


def _per_channel(**values: ArrayLike) -> list[Array]:
    """Return read-only float64 copies of one shape. Only single numbers are broadcast."""
    arrays = {}
    for name, value in values.items():
        array = np.asarray(value)
        if not np.can_cast(array.dtype, np.float64, "same_kind"):
            raise FoldError(f"the norm's {name} is {array.dtype.name}, not real numbers")
        arrays[name] = array.astype(np.float64)
        if not np.isfinite(arrays[name]).all():
            raise FoldError(f"the norm's {name} is not finite")
    shapes = {array.shape for array in arrays.values() if array.ndim} or {()}
    if len(shapes) > 1:
        found = ", ".join(f"{name} {array.shape}" for name, array in arrays.items() if array.ndim)
        raise FoldError(f"the norm's arrays differ in shape: {found}")
    (shape,) = shapes
    return [np.broadcast_to(array, shape) for array in arrays.values()]
