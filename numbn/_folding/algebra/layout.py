"""The layouts of weights: which axes hold the input channels, the outputs and the kernel."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import numpy as np

from .errors import FoldError
from .floats import Array

KINDS = ("conv", "deconv", "depthwise", "affine")

# fmt: off
_AXES = {
    #              conv     deconv   depthwise affine
    "pytorch":    ("oi...", "io...", "oi...",  "oi"),
    "onnx":       ("oi...", "io...", "oi...",  "io"),
    "chainer":    ("oi...", "io...", "mi...",  "oi"),
    "nnabla":     ("oi...", "io...", "o...",   "io"),
    "keras":      ("...io", "...oi", "...im",  "io"),
    "tensorflow": ("...io", "...oi", "...im",  "io"),
    "flax":       ("...io", "...io", "...io",  "io"),
}
# fmt: on


@dataclass(frozen=True)
class Layout:
    """How a layer stores its weight.

    `kind` is "conv", "deconv", "depthwise" or "affine". In `axes`, `i` and `o` are the input and
    output channels, `m` is a depthwise layer's multiplier, and `...` stands for the kernel axes.

    With `groups`, a conv holds all of `o` and one group of `i`, and a deconv holds all of `i` and
    one group of `o`. A depthwise layer has one group per input channel, and need not state that.
    If an affine weight has more than two axes, `o` stands for all but one of them.

    The norm may cover all of those axes or some. A depthwise layer's output channel is `i·M + m`.

    >>> Layout.of("pytorch", "deconv", groups=2)
    Layout(kind='deconv', axes='io...', groups=2)
    """

    __module__ = "numbn.fold"

    kind: str
    axes: str
    groups: int = 1

    def __post_init__(self) -> None:
        _check_kind(self.kind)
        channels = ("io", "im", "o") if self.kind == "depthwise" else ("io",)
        kernels = 0 if self.kind == "affine" else 1
        if "".join(sorted(self._letters)) not in channels or self.axes.count("...") != kernels:
            example = _AXES["chainer"][KINDS.index(self.kind)]
            raise FoldError(
                f"{self.axes!r} is no {self.kind} layout: an example of axes is {example!r}"
            )
        if not isinstance(self.groups, Integral) or self.groups < 1:
            raise FoldError(f"groups must be a whole number from 1 up, got {self.groups!r}")
        if self.kind == "affine" and self.groups != 1:
            raise FoldError("an affine layer has no groups")

    @classmethod
    def of(cls, framework: str, kind: str, *, groups: int = 1) -> Self:
        """Return the layout that `framework` uses for layers of `kind`.

        | framework | conv | deconv | depthwise | affine |
        |---|---|---|---|---|
        | pytorch | `oi...` | `io...` | `oi...` | `oi` |
        | onnx | `oi...` | `io...` | `oi...` | `io` |
        | chainer | `oi...` | `io...` | `mi...` | `oi` |
        | nnabla | `oi...` | `io...` | `o...` | `io` |
        | keras, tensorflow | `...io` | `...oi` | `...im` | `io` |
        | flax | `...io` | `...io` | `...io` | `io` |

        State any other yourself. ONNX's Gemm with `transB` has `oi`. With channels last, nnabla's
        conv has `o...i` and its deconv `i...o`.
        """
        if framework not in _AXES:
            raise FoldError(f"unknown framework {framework!r}: choose from {', '.join(_AXES)}")
        _check_kind(kind)
        return cls(kind, _AXES[framework][KINDS.index(kind)], groups)

    @property
    def _letters(self) -> str:
        return self.axes.replace("...", "")

    def _by_group(self, weight: Array, inputs: int | None = None) -> Array:
        """View a C-contiguous weight as (group, output in group, input in group, *kernel).

        Every layout comes down to this form, so the algebra is written for it alone. `inputs` is
        the number of input channels, for depthwise weights that do not show it.
        """
        if weight.size == 0 or weight.ndim < len(self._letters) + ("..." in self.axes):
            raise self._misfit(weight, "it is empty" if weight.size == 0 else "it has too few axes")
        if self.kind == "affine":
            if self.axes == "oi":
                return weight.reshape(1, -1, weight.shape[-1])
            return weight.reshape(1, weight.shape[0], -1).swapaxes(1, 2)
        if self.kind == "conv":
            return self._split(weight, "oi", self.groups)
        if self.kind == "deconv":
            return self._split(weight, "io", self.groups).swapaxes(1, 2)
        if "m" in self.axes:
            view = self._leading(weight, "im")[:, :, np.newaxis]
            if self.groups not in (1, len(view)):
                raise self._misfit(weight, f"it has {len(view)} groups, not {self.groups}")
            return view
        groups = self.groups if self.groups > 1 else inputs or 1
        if "i" not in self.axes:
            return self._split(weight, "o", groups)[:, :, np.newaxis]
        view = self._split(weight, "oi", groups)
        if view.shape[2] != 1:
            raise self._misfit(weight, "its axis i must have length 1")
        return view

    def _output_shape(self, weight: Array) -> tuple[int, ...]:
        """Return the shape of the layer's output channels, which is that of its bias."""
        channels = math.prod(self._by_group(weight).shape[:2])
        if self.kind != "affine":
            return (channels,)
        return weight.shape[:-1] if self.axes == "oi" else weight.shape[1:]

    def _leading(self, weight: Array, letters: str) -> Array:
        """Move the axes named by `letters` to the front."""
        before, _, after = self.axes.partition("...")
        positions = [
            before.index(c) if c in before else after.index(c) - len(after) for c in letters
        ]
        return np.moveaxis(weight, positions, range(len(letters)))

    def _split(self, weight: Array, letters: str, groups: int) -> Array:
        """Move the axes named by `letters` to the front, and cut the first into groups."""
        view = self._leading(weight, letters)
        if len(view) % groups:
            raise self._misfit(weight, f"{len(view)} channels do not divide into {groups} groups")
        return view.reshape(groups, -1, *view.shape[1:])

    def _misfit(self, weight: Array, reason: str) -> FoldError:
        return FoldError(
            f"a weight of shape {weight.shape} does not fit the {self.kind} layout "
            f"{self.axes!r}: {reason}"
        )


def _check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise FoldError(f"unknown kind of layer {kind!r}: choose from {', '.join(KINDS)}")
