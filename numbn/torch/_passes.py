"""The three passes of one call to a norm, on plain tensors, with no autograd.

All the classes take and return the same things, whether or not they have a use for each.
"""

from torch import Tensor

from .._engine import plan_in
from .._engine.arrays.torch import adopt, on_device
from .._engine.maths import Operation, operations

Maybe = Tensor | None


def run(
    operation: Operation, *tensors: Maybe, eps: float = 0.0, decay: float = 0.0, out: Maybe = None
) -> tuple[Tensor, ...]:
    """An operation's outputs and results, with the channels on axis 1."""
    arrays = [t if t is None or (t.data_ptr() and not t.is_neg()) else _stored(t) for t in tensors]
    arrays.append(out)
    library = on_device(arrays[0].device)  # type: ignore[union-attr]
    return plan_in(library, operation, arrays, 1).run(arrays, (eps, decay, 1.0))


def _stored(tensor: Tensor) -> Tensor:
    """Autograd may pass a gradient that is only marked as zero or negated, and not stored so."""
    return adopt("tensor", tensor.clone())[1]


class GivenStatistics:
    """Evaluation mode."""

    uses_statistics = True  # do the results depend on `mean` and `var`?

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def forward(self, x: Tensor, gamma: Maybe, beta: Maybe, mean: Maybe, var: Maybe) -> Tensor:
        return run(operations.FIXED_FORWARD, x, mean, var, gamma, beta, eps=self.eps)[0]

    def backward(
        self, gy: Tensor, x: Tensor, gamma: Maybe, mean: Maybe, var: Maybe
    ) -> tuple[Maybe, ...]:
        """The gradients of the arguments of `forward`."""
        return tuple(run(operations.FIXED_BACKWARD, x, gy, mean, var, gamma, eps=self.eps))

    def second_order(
        self, gy: Tensor, x: Tensor, gamma: Maybe, mean: Maybe, var: Maybe, *cotangents: Maybe
    ) -> tuple[Maybe, ...]:
        """The gradients of the arguments of `backward`, from a cotangent for each result."""
        arrays = x, gy, cotangents[0], mean, var, gamma, *cotangents[1:]
        gx2, ggy2, *others = run(operations.FIXED_SECOND_ORDER, *arrays, eps=self.eps)
        return ggy2, gx2, *others


class BatchStatistics:
    """Training mode. `mean` and `var` are the running statistics, which `forward` updates."""

    uses_statistics = False

    def __init__(self, eps: float, momentum: float) -> None:
        self.eps, self.decay = eps, 1.0 - momentum

    def forward(self, x: Tensor, gamma: Maybe, beta: Maybe, mean: Maybe, var: Maybe) -> Tensor:
        return self._normalize(operations.FORWARD, x, gamma, beta, mean, var)

    def backward(self, gy: Tensor, x: Tensor, gamma: Maybe, *_: None) -> tuple[Maybe, ...]:
        return *run(operations.BACKWARD, x, gy, *self.stats, gamma), None, None

    def second_order(
        self, gy: Tensor, x: Tensor, gamma: Maybe, mean: None, var: None, *cotangents: Maybe
    ) -> tuple[Maybe, ...]:
        u, a, b = cotangents[:3]
        gx2, ggy2, ggamma2 = run(operations.SECOND_ORDER, x, gy, u, *self.stats, gamma, a, b)
        return ggy2, gx2, ggamma2, None, None

    def _normalize(self, operation: Operation, *tensors: Maybe) -> Tensor:
        y, mean, residual, _, inv_std = run(operation, *tensors, eps=self.eps, decay=self.decay)
        self.stats = mean, residual, inv_std
        return y
