"""What the operations return. Earlier releases' pickles name this module, so it keeps its name."""

from collections import namedtuple
from typing import Any, Self

from . import _engine as engine
from ._engine.arrays import Array, Axes
from ._engine.maths import PLAIN, Fusion, operations
from ._engine.maths.sums import MomentSums, statistics


class _WithMore:
    """A named tuple with further attributes, which unpacking leaves out."""

    residual: Array | None = None

    def _replace(self, **changes: Any) -> Self:
        changed = super()._replace(**changes)  # type: ignore[misc]
        vars(changed).update(vars(self))
        return changed


class Gradients(_WithMore, namedtuple("Gradients", "x gamma beta")):
    """The gradient with respect to each argument of `batch_norm`.

    It unpacks as `x, gamma, beta`. `.residual` is None if there was none.
    """

    __module__ = "numbn"


class SecondOrderGradients(_WithMore, namedtuple("SecondOrderGradients", "x gamma gy")):
    """The gradient with respect to each argument of `batch_norm_backward`.

    It unpacks as `x, gamma, gy`. There are also `.beta` and `.residual`, which hold zeros unless
    the activation is curved. `.residual` is None if there was none.
    """

    __module__ = "numbn"

    beta: Array | None = None


class FixedGradients(_WithMore, namedtuple("FixedGradients", "x gamma beta mean var")):
    """The gradient with respect to each argument of `fixed_batch_norm`.

    It unpacks as `x, gamma, beta, mean, var`. `.residual` is None if there was none.
    """

    __module__ = "numbn"


class FixedSecondOrderGradients(
    _WithMore, namedtuple("FixedSecondOrderGradients", "x gamma mean var gy")
):
    """The gradient with respect to each argument of `fixed_batch_norm_backward`.

    It unpacks as `x, gamma, mean, var, gy`. `.beta` and `.residual` are as in
    `SecondOrderGradients`.
    """

    __module__ = "numbn"

    beta: Array | None = None


class Stats:
    """What `batch_norm_forward` found, for the gradients to use. The arrays are float64.

    Attributes:
        mean: The mean of each channel.
        var: Its variance, divided by the number of values and without eps.
        inv_std: 1 / sqrt(var + eps).
        channel_axis: The axes of x that were kept, as an ascending tuple.
        eps: The eps that was used.

    Its constructor is not public.
    """

    __module__ = "numbn"

    __slots__ = ("_fusion", "_kept", "channel_axis", "eps", "inv_std", "mean", "var")

    def __init__(
        self, found: dict[str, Array], axes: Axes, eps: float, slope: float, added: Fusion
    ) -> None:
        self.mean, self.var, self.inv_std = found.pop("mean"), found.pop("var"), found.pop("r")
        self.channel_axis, self.eps, self._kept, self._fusion = axes, eps, found, added
        found["slope"] = slope

    def __getstate__(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self.__slots__}
        return state | {"_fusion": tuple(self._fusion)}  # so that it names no other module

    def __setstate__(self, state: dict[str, Any] | tuple[None, dict[str, Any]]) -> None:
        if isinstance(state, tuple):  # as the first release wrote it
            state = {"_fusion": PLAIN} | state[1]
            state["_kept"] = {"remainder": state.pop("_residual")}
        state["_fusion"] = Fusion(*state["_fusion"])
        for name in self.__slots__:
            setattr(self, name, state[name])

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

    Its constructor is not public.
    """

    __module__ = "numbn"

    __slots__ = ("_residual", "count", "mean", "var")

    def __init__(self, count: int, mean: Array, var: Array, *, _residual: Array = 0.0) -> None:
        self.count, self.mean, self.var = count, mean, var
        self._residual = _residual  # what float64 could not hold of the mean

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both batches together."""
        if not isinstance(other, Moments):
            raise TypeError(f"other must be a Moments, not {type(other).__name__}")
        if other.mean.shape != self.mean.shape:
            shapes = tuple(other.mean.shape), tuple(self.mean.shape)
            raise ValueError("other has channel shape {}, but this has {}".format(*shapes))
        both = self, other
        if any(hasattr(each.mean, "__cuda_ndarray__") for each in both):
            found = self._merge_by_kernel(other)
        else:
            left, right = (MomentSums.of(m.count, m.mean, m._residual, m.var) for m in both)
            found = statistics(*left.merge(right))
        count = self.count + other.count
        return Moments(count, found["mean"], found["var"], _residual=found["remainder"])

    def _merge_by_kernel(self, other: "Moments") -> dict[str, Array]:
        """Numba's device arrays have no arithmetic."""
        named = {"x": self.mean}
        for prefix, each in (("", self), ("other_", other)):
            remainder = None if type(each._residual) is float else each._residual
            own = {"m": each.count, "mean": each.mean, "remainder": remainder, "var": each.var}
            named |= {prefix + name: value for name, value in own.items()}
        found = engine.run(operations.MERGE, named, tuple(range(self.mean.ndim)))
        return {name.removeprefix("merged_"): array for name, array in found.items()}

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, mean={self.mean!r}, var={self.var!r})"
