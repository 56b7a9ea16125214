"""What became of each norm of a model."""

from dataclasses import dataclass

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._engine.checks import Activation, activation_as_given
from . import _fusion
from ._convert import check_model, is_converted, why_not_convertible
from ._folding import is_norm
from ._modules import Norm


@dataclass(frozen=True)
class Row:
    """One norm. Pickles name this class, so it must stay here."""

    name: str
    converted: bool
    activation: Activation = None
    residual: bool = False
    reason: str | None = None

    def __str__(self) -> str:
        steps = ["norm", *["sum"] * self.residual, *[str(self.activation)] * bool(self.activation)]
        what = " + ".join(steps) if self.converted else "not converted"
        return f"{self.name!r}: {what}" + f" ({self.reason})" * bool(self.reason)


class Rows(tuple[Row, ...]):
    def __str__(self) -> str:
        converted, fused = (
            sum(bool(getattr(r, name)) for r in self) for name in ("converted", "activation")
        )
        return "\n".join([*map(str, self), f"{converted} of {len(self)} converted, {fused} fused"])


def report(model: nn.Module) -> Rows:
    """A row for each norm of `model`, as it would run now. Printing it gives a line for each.

    A row has the norm's `name`, whether it is `converted`, the `activation` that it has taken in
    or None, whether it has taken in a `residual` sum too, and the `reason` if anything was left.

    >>> from numbn.torch import convert
    >>> model = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(), nn.BatchNorm1d(3))
    >>> print(report(convert(model, fuse=True)))
    '0': norm + relu
    '2': norm (its output is returned)
    2 of 2 converted, 1 fused
    """
    check_model(model)
    return Rows(_row(model, name, norm) for name, norm in model.named_modules() if is_norm(norm))


def _row(model: nn.Module, name: str, norm: nn.Module) -> Row:
    if not isinstance(norm, _BatchNorm):
        return Row(name, False, reason="it is no subclass of PyTorch's batch norms")
    if not is_converted(norm):
        return Row(
            name, False, reason=why_not_convertible(norm) or "convert has not been called on it"
        )
    if isinstance(norm, Norm) and norm.activation:
        return Row(name, True, norm.activation)
    site = _fusion.site_in(model, name, norm)
    if site is None or isinstance(site, str):
        return Row(name, True, reason=site)
    return Row(name, True, activation_as_given(site.activation, site.slope), site.has_residual)
