"""What the operations return."""

from typing import NamedTuple

from ._engine import plan_for
from ._engine.arrays import Array, Axes
from ._engine.maths import formulas


class Gradients(NamedTuple):
    """The gradient with respect to each argument of `batch_norm`."""

    x: Array
    gamma: Array
    beta: Array


class SecondOrderGradients(NamedTuple):
    """The gradient with respect to each argument of `batch_norm_backward`."""

    x: Array
    gamma: Array
    gy: Array


class FixedGradients(NamedTuple):
    """The gradient with respect to each argument of `fixed_batch_norm`."""

    x: Array
    gamma: Array
    beta: Array
    mean: Array
    var: Array


class FixedSecondOrderGradients(NamedTuple):
    """The gradient with respect to each argument of `fixed_batch_norm_backward`."""

    x: Array
    gamma: Array
    mean: Array
    var: Array
    gy: Array


class Stats:
    """What `batch_norm_forward` found, for the gradients to use. The arrays are float64.

    Attributes:
        mean: The mean of each channel.
        var: Its variance, divided by the number of values and without eps.
        inv_std: 1 / sqrt(var + eps).
        channel_axis: The axes of x that were kept, as an ascending tuple.
        eps: The eps that was used.
    """

    __slots__ = ("_residual", "channel_axis", "eps", "inv_std", "mean", "var")

    def __init__(
        self, mean: Array, residual: Array, var: Array, inv_std: Array, axes: Axes, eps: float
    ) -> None:
        self.mean, self.var, self.inv_std = mean, var, inv_std
        self._residual = residual  # what float64 could not hold of the mean
        self.channel_axis, self.eps = axes, eps

    def __repr__(self) -> str:
        return (
            f"Stats(mean={self.mean!r}, var={self.var!r}, "
            f"channel_axis={self.channel_axis}, eps={self.eps})"
        )


class Moments:
    """The statistics of each channel of a batch. The arrays are float64, and 0 if it was empty.

    Attributes:
        count: The number of values in each channel.
        mean: Their mean.
        var: Their variance, divided by `count`.
    """

    __slots__ = ("_residual", "count", "mean", "var")

    def __init__(self, count: int, mean: Array, var: Array, *, _residual: Array = 0.0) -> None:
        self.count, self.mean, self.var, self._residual = count, mean, var, _residual

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both batches together."""
        if not isinstance(other, Moments):
            raise TypeError(f"other must be a Moments, not {type(other).__name__}")
        if other.mean.shape != self.mean.shape:
            shapes = tuple(other.mean.shape), tuple(self.mean.shape)
            raise ValueError("other has channel shape {}, but this has {}".format(*shapes))
        both = self, other
        if any(hasattr(m.mean, "__cuda_ndarray__") for m in both):
            mean, residual, var = self._merge_by_kernel(other)
        else:
            sums = [formulas.moment_sums(m.count, m.mean, m._residual, m.var) for m in both]
            mean, residual, var = formulas.statistics(formulas.merge_moments(*sums))
        return Moments(self.count + other.count, mean, var, _residual=residual)

    def _merge_by_kernel(self, other: "Moments") -> tuple[Array, ...]:
        """Numba's device arrays have no arithmetic."""
        from ._engine.cuda.moments import MERGE

        given = [value for m in (self, other) for value in (m.mean, m._residual, m.var)]
        values = [None if type(value) is float else value for value in (self.mean, *given, None)]
        plan, arrays = plan_for(MERGE, tuple(values), tuple(range(self.mean.ndim)))
        return plan.run(arrays, (self.count, other.count, 0.0))

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, mean={self.mean!r}, var={self.var!r})"
