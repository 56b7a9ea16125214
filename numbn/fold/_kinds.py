"""What kind of layer a weight belongs to, as far as names and shapes can tell."""

import re
from typing import NamedTuple

from ._errors import FoldError
from ._floats import Array
from ._frameworks import Layer
from ._layout import Layout

_DECONV_NAME = re.compile(r"deconv|transpose|conv_?t(?![a-z])|(?<![a-z])tconv", re.IGNORECASE)
_UPWARD_NAME = re.compile(r"(?<![a-z])up(?![a-z])|upconv|upsampl", re.IGNORECASE)


class Clues(NamedTuple):
    """What a file shows of a layer, and of a norm that is said to be beside it."""

    framework: str
    layer: Layer
    weight: Array
    mean: Array

    def layout(self, kind: str, groups: int = 1) -> Layout:
        # nnabla's norms keep the axes of their input, so they show where its channels are.
        channel_last = self.mean.ndim > 2 and self.mean.shape[-1] > 1
        return Layout.of(self.framework, kind, groups=groups, channel_last=channel_last)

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
            kernel = self.layout("conv")._by_group(self.weight).shape[3:]
            if _UPWARD_NAME.search(self.layer.name):
                return "its name suggests a deconv"
            if all(size % 2 == 0 for size in kernel):
                return f"its shape {self.weight.shape}, with an even kernel, suggests a deconv"
        return None
