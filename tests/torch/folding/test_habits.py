"""Programs in the ways that people write them, where a fold could silently change a result."""

import copy
import functools
import importlib.util
import operator
import random
import sys
import weakref

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numbn.torch  # noqa: E402
from numbn.fold import FoldError  # noqa: E402

from ...folding.checkpoints.models import randomized  # noqa: E402
from .models import IMAGES, Frozen, Net, ResNet18, conv, noise, norm  # noqa: E402

X = noise(*IMAGES)


class Pair(nn.Module):
    """A pair that folds, until a subclass gives `use` a reason to keep it."""

    def __init__(self):
        super().__init__()
        self.c, self.bn = conv(bias=False), norm()

    def forward(self, x):
        return self.bn(self.c(x))


def check(build, use=lambda model, x: model.use(x)):
    """Fold one of two equal models, compare them, and return the report."""
    model, original = randomized(build()), randomized(build())
    report = numbn.torch.fold_in_place(model, X)
    results = []
    for each in (model, original):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            results.append(use(each, noise(*IMAGES, seed=1)))
    assert_close(*results, rtol=1e-9, atol=1e-9)
    return report


def hooks_the_layer(m, x):
    seen = []
    handle = m.c.register_forward_hook(lambda module, args, y: seen.append(y))
    m(x)
    handle.remove()
    return seen


def hooks_every_norm(m, x):
    seen = []
    for module in m.children():
        if hasattr(module, "running_var"):
            module.register_forward_pre_hook(lambda _, args: seen.append(args))
    m(x)
    return seen


def returns_its_variables(m, x):
    before = m.c(x)
    after = m.bn(before)
    return locals()["before"], after


def sets_an_outer_variable(m, x):
    is_raw = False

    def decide():
        nonlocal is_raw
        is_raw = True

    decide()
    return m.c(x) if is_raw else m(x)


class EarlyExit(Exception):
    pass


def raises_its_result(m, x):
    try:
        y = m.c(x)
        if len(x) > 1:
            raise EarlyExit(y)
        return m.bn(y)
    except EarlyExit as early:
        return early.args


def skips_norms_by_their_text(m, x):
    y = m(x)
    return [y for module in m.children() if "BatchNorm" not in str(module)]


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block):
        return block.c(x)


@pytest.mark.parametrize(
    "use",
    [
        *(hooks_the_layer, hooks_every_norm, returns_its_variables, sets_an_outer_variable),
        *(raises_its_result, skips_norms_by_their_text),
        lambda m, x: eval("m.c")(x),
        lambda m, x: vars(m)["_modules"]["c"](x),
        lambda m, x: operator.attrgetter("c")(m)(x),
        lambda m, x: functools.reduce(getattr, ["c"], m)(x),
        lambda m, x: torch.func.functional_call(
            m, {"c.weight": x[:, :, 0, :2].reshape(4, 4, 1, 1)}, x
        ),
        lambda m, x: Reversible.apply(x, m),
        lambda m, x, **options: functional.conv_transpose2d(x, m.c.weight, **options),
    ],
)
def test_a_method_that_reaches_the_layer_in_a_roundabout_way_keeps_the_norm(use):
    assert not check(type("Model", (Pair,), {"use": use})).folded


def test_the_pair_alone_folds():
    assert check(Pair, Pair.forward).folded


class WithLambda(Pair):
    def __init__(self):
        super().__init__()
        self.use = lambda x: self.c(x)


class WithSecondHead(Pair):
    def __init__(self):
        super().__init__()
        self.use = nn.Sequential(self.c, nn.ReLU())


class WithCachedWeight(Pair):
    @functools.cached_property
    def flipped(self):
        return self.c.weight.flip(0)

    def use(self, x):
        return functional.conv2d(x, self.flipped)


class WithSwitch(Pair):
    is_raw = False

    def return_features(self, enable=True):
        self.is_raw = enable

    def forward(self, x):
        y = self.c(x)
        return y if self.is_raw else self.bn(y)


class WithProperty(WithSwitch):
    return_features = None
    mode = property(fset=lambda self, name: setattr(self, "is_raw", name == "features"))


class WithTable(Pair):
    def __init__(self):
        super().__init__()
        self.options = {"raw": False}

    def configure(self, **options):
        self.options.update(options)

    def forward(self, x):
        return self.c(x) if self.options["raw"] else super().forward(x)


class WithSteps(Pair):
    def embed(self, x):
        return self.c(x)

    def forward(self, x):
        return self.bn(self.embed(x))


class MonteCarlo(nn.Sequential):
    def __init__(self):
        super().__init__(norm(), nn.Dropout(), conv())

    def use(self, x):
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.train()
        return self(x)


class Padded(nn.Sequential):
    def __init__(self):
        super().__init__(norm(), nn.AvgPool2d(3, 1), conv())

    def use(self, x):
        self[1].padding = 1
        return self(x)


class WithWeakReference(Pair):
    def __init__(self):
        super().__init__()
        self.layer = weakref.ref(self.c)

    def use(self, x):
        return self.layer()(x)


@pytest.mark.parametrize(
    "kind", [WithLambda, WithSecondHead, WithCachedWeight, WithWeakReference, MonteCarlo, Padded]
)
def test_every_way_into_the_model_counts(kind):
    assert not check(kind).folded


def test_a_setting_that_the_model_s_own_setter_changes_may_have_any_value():
    assert not check(WithSwitch, lambda m, x: m.return_features() or m(x)).folded
    assert not check(WithProperty, lambda m, x: setattr(m, "mode", "features") or m(x)).folded
    assert not check(WithTable, lambda m, x: m.configure(raw=True) or m(x)).folded


class WithFlag(Pair):
    def forward(self, x, return_features=False):
        y = self.c(x)
        return y if return_features else self.bn(y)


def test_a_wrapped_model_keeps_its_methods_and_flags_too():
    assert not check(lambda: nn.Sequential(WithFlag()), lambda m, x: m[0](x, True)).folded
    assert not check(lambda: nn.Sequential(WithSteps()), lambda m, x: m[0].embed(x)).folded


def test_a_model_whose_norms_alone_are_in_evaluation_mode_may_follow_them():
    model = Net(lambda m, x: m.bn(m.c(x)) if m.training else m.c(x), c=conv(), bn=Frozen(4))
    expected = randomized(model)(X)
    model.training = True
    assert not numbn.torch.fold_in_place(model, X).folded
    assert_close(model.eval()(X), expected)


def test_a_package_with_the_name_of_one_of_python_s_is_read(tmp_path, monkeypatch):
    source = "class Mixin:\n    def use(self, x):\n        return self.c(x)\n"
    (path := tmp_path / "models.py").write_text(source)
    spec = importlib.util.spec_from_file_location("code.models", path)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert not check(type("Model", (module.Mixin, Pair), {})).folded


def test_a_helper_that_is_imported_on_first_use_may_do_anything(tmp_path, monkeypatch):
    def use(m, x):
        from late_helpers import embed

        return embed(m, x)

    (tmp_path / "late_helpers.py").write_text("def embed(m, x):\n    return m.c(x)\n")
    monkeypatch.syspath_prepend(tmp_path)
    report = check(type("Model", (Pair,), {"use": use}))
    del sys.modules["late_helpers"]
    assert "not imported yet" in report.kept[0].reason


def test_a_patch_of_pytorch_s_own_class_is_read(monkeypatch):
    stock = nn.Conv2d.forward
    monkeypatch.setattr(nn.Conv2d, "forward", lambda self, x: stock(self, x).relu())
    assert not check(Pair, Pair.forward).folded


def test_a_sum_in_place_does_not_reach_the_input_of_a_norm():
    def forward(m, x):
        y = m.bn(x)
        y += m.d(x)
        return m.c(y), x

    check(lambda: Net(forward, bn=norm(), c=conv(), d=conv()), Net.__call__)


def test_a_class_that_only_saves_and_loads_keeps_no_norm():
    mixin = pytest.importorskip("huggingface_hub").PyTorchModelHubMixin
    assert check(type("Model", (Pair, mixin), {}), Pair.forward).folded


def test_a_frozen_model_folds():
    assert check(lambda: numbn.torch.freeze(Pair()), Pair.forward).folded


class Checking(nn.BatchNorm2d):
    def forward(self, x, residual=None):
        y = super().forward(x)
        return y + residual if torch.is_tensor(residual) else y


class Calling(nn.BatchNorm2d):
    def __call__(self, x, residual):
        return super().__call__(x) + residual


@pytest.mark.parametrize("kind", [Checking, Calling])
def test_a_norm_that_does_more_than_a_trace_shows_stays(kind):
    def build():
        return Net(lambda m, x: m.bn(m.c(x), x), c=conv(), bn=kind(4))

    assert not check(build, Net.__call__).folded


@pytest.mark.parametrize("name", ["c.weight", "bn.running_mean"])
def test_an_array_that_is_not_saved_cannot_take_part(name):
    model, (path, _, own) = randomized(Pair()), name.partition(".")
    module = model.get_submodule(path)
    tensor = getattr(module, own).data
    delattr(module, own)
    module.register_buffer(own, tensor, persistent=False)
    stock, expected = copy.deepcopy(model), model(X)
    report = numbn.torch.fold_in_place(model, X)
    stock.load_state_dict(model.state_dict(), strict=False)
    assert_close(stock(X), expected)
    assert "state dict" in report.kept[0].reason


def test_a_fused_model_that_keeps_some_norms_is_right():
    def build():
        model = ResNet18(width=2)
        model.conv1 = nn.Conv2d(4, 2, 1)
        model.layer1[0].conv1.register_forward_hook(lambda *_: None)
        model.layer2[0].conv2.register_forward_hook(lambda *_: None)
        return numbn.torch.convert(model, fuse=True)

    report = check(build, lambda m, x: (m(x), numbn.torch.convert(m, fuse=True)(x)))
    assert (len(report.folded), len(report.kept)) == (18, 2)


def warms_up(m, x):
    m.calls += 1
    return x if m.calls > 5 else -x


def smooths(m, x):
    m.history.append(x)
    return m.history[-5] if len(m.history) > 5 else x


@pytest.mark.parametrize(
    "forward",
    [
        *(warms_up, smooths),
        lambda m, x: -x if random.random() < 1e-9 else x,
        lambda m, x: -x if np.random.rand() < 1e-9 else x,  # noqa: NPY002
    ],
)
def test_a_copy_is_refused_if_a_later_call_may_take_another_way(forward):
    with pytest.raises(FoldError, match="cannot be traced"):
        numbn.torch.fold(Net(forward, calls=0, history=[]), X)


@pytest.mark.parametrize("neutral", [torch.ones(4, dtype=bool), torch.ones(4, dtype=int), 1, 1.0])
def test_a_neutral_example_does_not_hide_a_test_of_its_type(neutral):
    class Scaled(nn.Module):
        def forward(self, x, scale):
            return x * scale if isinstance(scale, type(neutral)) else x

    with pytest.raises(FoldError, match="something else"):
        numbn.torch.fold(Scaled(), X, neutral)
