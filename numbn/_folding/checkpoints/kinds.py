"""What kind of layer a weight belongs to, as far as names and shapes can tell."""

import re
from dataclasses import replace
from typing import NamedTuple

from ..algebra import Array, FoldError, Layout
from .naming import LayerKeys
from .plan import Pair

_DECONV_NAME = re.compile(r"deconv|transpose|conv_?t(?![a-z])|(?<![a-z])tconv", re.IGNORECASE)
_UPWARD_NAME = re.compile(r"(?<![a-z])up(?![a-z])|upconv|upsampl", re.IGNORECASE)
_NNABLA_CHANNEL_LAST = {"conv": "o...i", "deconv": "i...o"}


class Clues(NamedTuple):
    """The names and shapes of a layer and its norm, from which the layer's kind is inferred."""

    framework: str
    layer: LayerKeys
    weight: Array
    mean: Array

    def layout(self, kind: str, groups: int = 1) -> Layout:
        # nnabla's norms keep the axes of their input, so they show where its channels are.
        channel_last = self.mean.ndim > 2 and self.mean.shape[-1] > 1
        if self.framework == "nnabla" and channel_last and kind in _NNABLA_CHANNEL_LAST:
            return Layout(kind, _NNABLA_CHANNEL_LAST[kind], groups)
        return Layout.of(self.framework, kind, groups=groups)

    def widths(self, kind: str, groups: int = 1) -> tuple[int, int]:
        """Return the layer's input and output channels as a `kind`, or zeros if it is none."""
        try:
            count, outputs, inputs = self.layout(kind, groups)._by_group(self.weight).shape[:3]
        except FoldError:
            return 0, 0
        return count * inputs, count * outputs

    def feeds_norm(self, kind: str, groups: int = 1) -> bool:
        return self.widths(kind, groups)[1] == self.mean.size

    def deconv_groups(self) -> int:
        """Return the only number of groups with which a deconv might feed the norm."""
        return max(self.mean.size // max(self.widths("deconv")[1], 1), 1)

    def is_named_deconv(self) -> bool:
        if self.layer.kind:
            return self.layer.kind == "deconv"
        return self.weight.ndim > 2 and bool(_DECONV_NAME.search(self.layer.name))

    def plain_kind(self) -> str:
        """Return the layer's kind, supposing that it is no deconv."""
        return self.layer.kind or ("affine" if self.weight.ndim == 2 else "conv")

    def sign_of_deconv(self) -> str | None:
        """Return why the layer may be a deconv, if anything suggests that."""
        if self.is_named_deconv():
            return "its name suggests a deconv"
        if self.layer.kind or self.weight.ndim == 2:
            return None
        if not self.feeds_norm("conv"):
            fits = self.feeds_norm("deconv", self.deconv_groups())
            return f"its shape {self.weight.shape} suggests a deconv" if fits else None
        if self.feeds_norm("deconv"):
            if _UPWARD_NAME.search(self.layer.name):
                return "its name suggests a deconv"
            if self._has_even_kernel():
                return f"its shape {self.weight.shape}, with an even kernel, suggests a deconv"
        return None

    def might_be_conv(self) -> bool:
        """Say whether only its name suggests a deconv. Blocks with such names often hold convs."""
        if self.layer.kind or self.layout("conv").axes == self.layout("deconv").axes:
            return False
        return self.feeds_norm("conv") and not self._has_even_kernel()

    def _has_even_kernel(self) -> bool:
        kernel = self.layout("conv")._by_group(self.weight).shape[3:]
        return all(size % 2 == 0 for size in kernel)


def stated_layout(pair: Pair, clues: Clues) -> Layout:
    """Return the layout that `pair` states or leaves in no doubt, if `clues` agree with it."""
    layer, kind = clues.layer, pair.kind
    if kind and layer.kind and kind != layer.kind:
        raise FoldError(f"the kind is given as {kind}, but {layer.name!r} is named as {layer.kind}")
    if pair.direction != "previous":
        if layer.separable:
            raise FoldError("a separable conv takes only the norm that follows it")
        if kind is None and clues.weight.ndim > 2:
            raise FoldError("folding into the next layer needs the field 'kind'")
    if kind is None and (sign := clues.sign_of_deconv()):
        raise FoldError(f"state the layer's kind, as in LAYER:NORM:deconv[:GROUPS], since {sign}")
    if kind == "deconv" and pair.direction == "previous" and not pair.axes:
        groups = clues.deconv_groups()
        if groups != pair.groups and clues.feeds_norm(kind, groups):
            raise FoldError(
                f"a deconv of shape {clues.weight.shape} fits the norm's {clues.mean.size} "
                f"channels only if its groups are {groups}, as in LAYER:NORM:deconv:{groups}"
            )
    layout = clues.layout(kind or clues.plain_kind(), pair.groups)
    return replace(layout, axes=pair.axes) if pair.axes else layout
