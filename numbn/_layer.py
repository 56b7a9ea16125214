"""The layer: parameters, running statistics, and what the last call left for its gradients."""

import functools
import math
import os
import threading
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Never, Self

import numpy as np
from numpy.typing import DTypeLike

from . import _functional, _state
from ._common import float_types
from ._engine import checks
from ._engine.arrays import FLOAT32, FLOAT64, Array, placement
from ._engine.arrays.holding import Held, copies
from ._engine.checks import Activation, ChannelAxis
from ._engine.maths import operations
from ._results import Gradients, SecondOrderGradients, Stats

if TYPE_CHECKING:
    from .fold import ScaleShift


class _LastCall(NamedTuple):
    """What the gradients need of the last call."""

    x: Held
    residual: Held
    gamma: Array | None
    stats: Stats | None  # None in evaluation mode
    fixed: dict[str, Any]  # in evaluation mode, the other arguments of `fixed_batch_norm`
    follows_another: bool  # whether it replaced a call that had not been differentiated
    gy: Held | None = None


class BatchNorm:
    """Batch normalization with a learned scale and shift, and running statistics.

    In training mode, where it starts, a call normalizes by the batch's statistics and updates the
    running ones. In evaluation mode it normalizes by the running ones.

    Args:
        shape: The channel shape: the sizes of the axes that are kept.
        channel_axis: Those axes of the input. By default they are the ones after the first.
        eps: What is added to the variance under the square root.
        decay: How much of the running statistics a batch keeps. None averages all batches evenly.
        unbiased: Whether the running variance divides by m − 1, or by m as in Keras.
        scale: Whether there is a `gamma`.
        shift: Whether there is a `beta`.
        activation: What follows the norm, as in `batch_norm`.
        renorm: `(r_max, d_max)` for batch renormalization, as in `batch_norm`. A schedule may set
            the attribute at any step.
        ghost: The size of the ghost batches, as in `batch_norm`.
        allow_single: Whether a training batch with one value per channel is normalized by the
            running statistics, which it leaves alone. With a mask on a GPU, counting the values
            waits for the device.
        dtype: The type of `gamma` and `beta`. The running statistics are at least float32.
        device: Where the arrays are kept: "cpu", "cuda" or one such as "cuda:1".

    Attributes:
        gamma, beta: They start at 1 and 0. One that is turned off is None, as is its gradient.
        running_mean, running_var: They start at 0 and 1. With `decay=None`, each channel averages
            the batches in which it was finite.
        batches: How many batches those have seen.
        training: The mode.
        shape, channel_axis, eps, decay, unbiased, activation, renorm, ghost, allow_single: The
            arguments; `shape` as a tuple.

    The layer has gradients for its last call only. On the CPU it keeps that call's full-size arrays
    themselves, and raises a `RuntimeError` if they have changed by then. On a GPU it keeps copies.
    Either way that reads them again, so the functions are up to twice as fast as the layer.
    Threads may train one layer together, and no batch is lost. They share its last call, so each
    thread that needs gradients needs the functions.

    On a GPU the layer takes input from any library, and keeps its own arrays as Numba's. Reading or
    writing its state waits for the whole device. A pickle holds the state, the options and the
    device, and needs that device to load.

    >>> layer = BatchNorm(2)
    >>> y = layer(np.array([[1, 10], [3, 50]], np.float32))
    >>> layer.running_mean
    array([0.2, 3. ], dtype=float32)
    >>> layer.backward(np.ones_like(y)).beta
    array([2., 2.], dtype=float32)
    """

    __module__ = "numbn"

    def __init__(
        self,
        shape: int | tuple[int, ...],
        *,
        channel_axis: ChannelAxis = None,
        eps: float = 1e-5,
        decay: float | None = 0.9,
        unbiased: bool = True,
        scale: bool = True,
        shift: bool = True,
        activation: Activation = None,
        dtype: DTypeLike = np.float32,
        device: str = "cpu",
        renorm: tuple[float, float] | None = None,
        ghost: int | None = None,
        allow_single: bool = False,
        **refused: Never,
    ) -> None:
        if refused:
            checks.refuse_keywords("BatchNorm", refused)
        self.shape = checks.integers("shape", shape)
        if any(size < 0 for size in self.shape):
            raise ValueError(f"shape {self.shape} has a negative size")
        if channel_axis is not None:
            axes = checks.integers("channel_axis", channel_axis)
            if len(axes) != len(self.shape):
                raise ValueError(f"channel_axis {axes} must name one axis for each of {self.shape}")
        dtype = float_types.named("bfloat16") if str(dtype) == "bfloat16" else np.dtype(dtype)
        checks.float_type("dtype is", dtype)
        self.channel_axis = checks.channel_axis(channel_axis)
        self.eps = checks.eps(eps)
        self.decay = None if decay is None else checks.decay(decay)
        self.unbiased = bool(unbiased)
        self.activation = checks.activation_as_given(*checks.activation(activation))
        self.renorm, self.ghost = checks.renorm(renorm), checks.ghost(ghost)
        self.allow_single = bool(allow_single)
        self.training = True
        self.batches = 0  # how many the running statistics have seen
        self._dtype, self._device = dtype, device
        self._call: _LastCall | None = None
        self._counted: tuple[int, Array] | None = None  # `batches`, and how many each channel took
        self._lock = threading.Lock()

        place = functools.partial(placement.on_device, device)
        statistics_type = FLOAT64 if dtype == FLOAT64 else FLOAT32
        self.gamma: Array = place(np.ones(self.shape, dtype)) if scale else None
        self.beta: Array = place(np.zeros(self.shape, dtype)) if shift else None
        self.running_mean: Array = place(np.zeros(self.shape, statistics_type))
        self.running_var: Array = place(np.ones(self.shape, statistics_type))

    def __call__(
        self, x: Array, *, residual: Array | None = None, mask: Array | None = None
    ) -> Array:
        """Normalize x, with a `residual` and a `mask` as in `batch_norm`."""
        if not self.training or (self.allow_single and self._is_single(x, mask)):
            arrays = {
                "beta": self.beta,
                "mean": self.running_mean,
                "var": self.running_var,
                "mask": mask,
            }
            options = {name: getattr(self, name) for name in ("channel_axis", "eps", "activation")}
            y = _functional.fixed_batch_norm(x, self.gamma, residual=residual, **arrays, **options)
            self._remember(x, residual, None, copies(arrays, x) | options)
            return y
        named = vars(self) | {"x": x, "residual": residual, "mask": mask, "out": None}
        with self._lock:  # the running statistics take one batch at a time
            operation, counts = operations.FORWARD, None
            if self.decay is None:
                operation, counts = operations.AVERAGING_FORWARD, self._counts()
                named |= {"decay": 0.0, "batches": counts}
            y, stats, count = _functional.normalize(
                named, self.channel_axis, self.activation, operation, unbiased=self.unbiased
            )
            if count and 0 not in self.shape:
                self.batches += 1
            self._counted = None if counts is None else (self.batches, counts)
        self._remember(x, residual, stats, {})
        return y

    def _is_single(self, x: Array, mask: Array | None) -> bool:
        if mask is None:
            return math.prod(np.shape(x)) == math.prod(self.shape)
        axes = range(1, 1 + len(self.shape)) if self.channel_axis is None else self.channel_axis
        return _functional.moments(x, channel_axis=axes, mask=mask).count == 1

    def _remember(
        self, x: Array, residual: Array | None, stats: Stats | None, fixed: dict[str, Any]
    ) -> None:
        follows_another = self._call is not None and self._call.gy is None
        held = Held("x", x), Held("residual", residual), copies({"gamma": self.gamma}, x)["gamma"]
        self._call = _LastCall(*held, stats, fixed, follows_another)

    def _counts(self) -> Array:
        """A channel passes over a batch in which it is not finite, so each has its own count."""
        if self._counted and self._counted[0] == self.batches:
            return self._counted[1]
        return placement.beside(self.running_mean, np.full(self.shape, float(self.batches)))

    def backward(self, gy: Array) -> Gradients:
        """The gradients of `sum(y * gy)` for the last call, in the mode of that call."""
        call = self._last_call()
        if call.follows_another and call.gy:
            raise RuntimeError(
                "the layer was called more than once, and its last call has had its backward "
                "already; to differentiate several calls, use batch_norm_forward and "
                "batch_norm_backward, or a layer for each"
            )
        point, residual = (gy, call.x.get(), call.gamma), call.residual.get()
        found: Any
        if call.stats:
            found = _functional.batch_norm_backward(*point, call.stats, residual=residual)
        else:
            found = _functional.fixed_batch_norm_backward(*point, residual=residual, **call.fixed)
        self._call = call._replace(gy=Held("gy", gy))
        gradients = Gradients(found.x, *self._of_parameters(found))
        gradients.residual = found.residual
        return gradients

    def double_backward(
        self,
        ggx: Array | None,
        gggamma: Array | None = None,
        ggbeta: Array | None = None,
        *,
        ggresidual: Array | None = None,
    ) -> SecondOrderGradients:
        """The gradients of the last `backward`'s results, given a cotangent for each."""
        call = self._last_call()
        if call.gy is None:
            raise RuntimeError("double_backward differentiates backward: call backward(gy) first")
        cotangents, point = (ggx, gggamma, ggbeta), (call.gy.get(), call.x.get(), call.gamma)
        residual = call.residual.get()
        found: Any
        if call.stats:
            found = _functional.batch_norm_double_backward(
                *cotangents, *point, call.stats, residual=residual, ggresidual=ggresidual
            )
        else:
            found = _functional.fixed_batch_norm_double_backward(
                *cotangents,
                None,
                None,
                *point,
                residual=residual,
                ggresidual=ggresidual,
                **call.fixed,
            )
        ggamma2, gbeta2 = self._of_parameters(found)
        gradients = SecondOrderGradients(found.x, ggamma2, found.gy)
        gradients.beta, gradients.residual = gbeta2, found.residual
        return gradients

    def _of_parameters(self, found: Any) -> tuple[Array | None, Array | None]:
        return (
            None if self.gamma is None else found.gamma,
            None if self.beta is None else found.beta,
        )

    def train(self, mode: bool = True) -> Self:
        """Use each batch's statistics from now on, or with `mode=False` the running ones."""
        self.training = bool(mode)
        return self

    def eval(self) -> Self:
        """Use the running statistics from now on."""
        return self.train(False)

    def reset_running_stats(self) -> None:
        """Go back to mean 0, variance 1 and no batches seen."""
        self._assign({"running_mean": np.zeros(self.shape), "running_var": np.ones(self.shape)})
        self.batches, self._counted = 0, None

    def state_dict(self) -> dict[str, np.ndarray]:
        """NumPy copies of the parameters and running statistics, the batch count, and a version.

        This is version 1. It holds no options, such as eps. Bfloat16 is stored as float32. There is
        one count for all channels, so with `decay=None` a channel that had passed over some batches
        weighs later ones a little less after loading.
        """
        return _state.pack(self._on_host(), self.batches)

    def load_state_dict(self, d: Mapping[str, Any]) -> None:
        """Copy in a state of numbn's, PyTorch's or Chainer's: all of it, or on an error nothing.

        The arrays may be of any library and device.
        """
        arrays, batches = _state.unpack(d, self._on_host())
        self._assign(arrays)
        self.batches, self._counted = batches, None

    def save(self, file: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write `state_dict()` as an .npz file. An older file is replaced in one step."""
        _state.write(file, self.state_dict())

    def load(self, file: str | os.PathLike[str] | IO[bytes]) -> Self:
        """`load_state_dict` from an .npz file.

        A file that unpacks to over 96 bytes a channel plus 384 KiB is refused.
        """
        self.load_state_dict(_state.read(file, self.shape))
        return self

    def to_scale_shift(self) -> "ScaleShift":
        """The layer in evaluation mode, up to its activation, for `numbn.fold` to move."""
        from .fold import ScaleShift

        arrays = map(self._on_host().get, _state.ARRAYS)
        return ScaleShift.from_batch_norm(*arrays, eps=self.eps)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        usual = BatchNorm.__init__.__kwdefaults__ or {}
        options = [
            f"{name}={value if name == 'dtype' else repr(value)}"
            for name, value in self._options().items()
            if name in ("eps", "decay") or value != usual[name]
        ]
        shape = self.shape[0] if len(self.shape) == 1 else self.shape
        return f"BatchNorm({shape}, {', '.join(options)}){'' if self.training else '.eval()'}"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the versioned state and the options, and nothing of the last batch.

        Those of earlier releases name this module, which therefore must keep its name.
        """
        return {
            "shape": self.shape,
            "options": self._options(),
            "state": self.state_dict(),
            "training": self.training,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        BatchNorm.__init__(self, pickled["shape"], **pickled["options"])
        self.load_state_dict(pickled["state"])
        self.training = pickled["training"]

    def _options(self) -> dict[str, Any]:
        return {
            "channel_axis": self.channel_axis,
            "eps": self.eps,
            "decay": self.decay,
            "unbiased": self.unbiased,
            "scale": self.gamma is not None,
            "shift": self.beta is not None,
            "activation": self.activation,
            "renorm": self.renorm,
            "ghost": self.ghost,
            "allow_single": self.allow_single,
            "dtype": self._dtype,
            "device": self._device,
        }

    def _last_call(self) -> _LastCall:
        if self._call is None:
            raise RuntimeError("there is nothing to differentiate: call the layer first")
        return self._call

    def _on_host(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self, name) for name in _state.ARRAYS}
        return {name: placement.to_numpy(name, a) for name, a in arrays.items() if a is not None}

    def _assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Write the values in place, since an optimizer may hold the arrays."""
        for name, values in arrays.items():
            placement.assign(name, getattr(self, name), values)
