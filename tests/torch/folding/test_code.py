"""A fold stands on what the code says, whatever the example happened to do."""

import copy
import functools
import itertools
import types

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from numbn.torch import fold_in_place  # noqa: E402

from ...folding.checkpoints.models import randomized  # noqa: E402
from .models import IMAGES, Frozen, Net, conv, noise, norm  # noqa: E402

SHAPES = [IMAGES, (3, 4, 5, 7), (1, 4, 8, 2)]


def folded(**methods):
    """Fold a conv and a norm with these methods. Compare each, on every shape and argument."""
    model = type("Model", (nn.Module,), methods)()
    model.c, model.bn, model.on, model.names = conv(bias=False), norm(), True, ("c", "bn")
    original = copy.deepcopy(randomized(model))
    report = fold_in_place(model, noise(*IMAGES), False)
    for name, shape, flag in itertools.product(methods, SHAPES, (False, True)):
        if not name.startswith(("_", "init")):
            found, expected = (getattr(m, name)(noise(*shape), flag) for m in (model, original))
            assert_close(found, expected, rtol=1e-9, atol=1e-9)
    return report


def plain(m, x, flag):
    return m.bn(m.c(x))


def pads_odd_sizes(m, x, flag):
    x = m.bn(x)
    if x.shape[-1] % 2:
        x = functional.pad(x, (0, 1))
    return m.c(x)


def returns_early(m, x, flag):
    x = m.c(x)
    if flag:
        return x
    return m.bn(x)


def collects(m, x, flag):
    seen = []
    for layer in (m.c, m.bn):
        x = layer(x)
        if flag:
            seen.append(x)
    return x, seen


def breaks(m, x, flag):
    for layer in m.children():
        x = layer(x)
        if flag:
            break
    return x


def repeats(m, x, flag):
    y = m.c(x)
    for _ in range(len(x)):
        x = x + m.bn(y).relu_()
    return x


def takes_some(m, x, flag):
    for name in m.names[: 2 - flag]:
        x = getattr(m, name)(x)
    return x


def remembers(m, x, flag):
    y = m.bn(m.c(x)) if m.on else m.c(x)
    m.on = not flag
    return y


def recovers(m, x, flag):
    try:
        x = m.c(x)
        x = m.bn(x.view(IMAGES))
    except RuntimeError:
        pass
    return x


def recurses(m, x, flag):
    return m.bn(m.c(x)) if x.size(-1) % 2 == 0 else m.bn(x[..., 1:]) + recurses(m, x[..., 1:], flag)


def matches(m, x, flag):
    match flag:
        case True:
            return m.c(x)
        case _:
            return m.bn(m.c(x))


def generates(m, x, flag):
    def steps():
        yield (y := m.c(x))
        yield m.bn(y)

    return list(steps())[1 - flag]


class Helper:
    def __init__(self, model):
        self.model = model

    def run(self, x):
        return self.model.c(x)


@pytest.mark.parametrize(
    "forward",
    [
        *(pads_odd_sizes, returns_early, collects, breaks, repeats, takes_some, remembers),
        *(recovers, recurses, matches, generates),
        lambda m, x, flag: m.bn(m.c(x).relu() if flag else m.c(x)),
        lambda m, x, flag: (m.bn, m.c)[flag](m.c(x)),
        lambda m, x, flag: checkpoint(m.c, x, use_reentrant=False) if flag else plain(m, x, flag),
        lambda m, x, flag: functools.partial(m.c)(x) if flag else plain(m, x, flag),
        lambda m, x, flag: nn.Sequential(m.c)(x) if flag else plain(m, x, flag),
        lambda m, x, flag: next(map(m.c, [x])) if flag else plain(m, x, flag),
        lambda m, x, flag: Helper(m).run(x) if flag else plain(m, x, flag),
        lambda m, x, flag: m.c.forward(x) if flag else plain(m, x, flag),
        lambda m, x, flag: plain(m, x, flag) + (sum(p.sum() for p in m.parameters()) * flag),
        lambda m, x, flag: (m.bn.train(flag), plain(m, x, flag))[1],
        eval("lambda m, x, flag: m.c(x) if flag else m.bn(m.c(x))"),
    ],
)
def test_a_norm_stays_if_another_input_or_argument_takes_another_way(forward):
    assert not folded(forward=forward).folded


def checks_its_input(m, x, flag):
    y = m.c(x)
    if y.shape[1] != 4:
        raise ValueError(f"{y.shape} has the wrong channels")
    return m.bn(y)


def branches_around(m, x, flag):
    if flag:
        y = m.c(x)
        x = m.bn(y)
    while x.abs().max() > 1:
        x = m.bn(m.c(x)).tanh()
    return m.bn(m.c(x))


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        kwargs.pop("verbose", None)
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    "forward",
    [
        *(checks_its_input, branches_around, decorated(plain), torch.no_grad()(plain)),
        lambda m, x, flag: m.bn(m.c(x)) if m.on else m.c(x),
        lambda m, x, flag: getattr(m, f"b{'n'}")(m.get_submodule("c")(x)),
        lambda m, x, flag: [m.bn(m.c(part)) for part in x.split(1)],
        lambda m, x, flag: checkpoint(lambda y: m.bn(m.c(y)), x, use_reentrant=False),
        lambda m, x, flag: plain(m, x.to(next(m.parameters()).dtype), flag),
    ],
)
def test_a_norm_folds_if_every_way_has_the_pair(forward):
    assert folded(forward=forward).folded


class TestOtherMethods:
    def test_a_last_norm_stays_out_of_the_classifier(self):
        methods = {"features": lambda m, x, flag: m.bn(x.relu())}
        methods["forward"] = lambda m, x, flag: m.c(m.features(x, flag))
        assert "is returned by features()" in folded(**methods).kept[0].reason

    @pytest.mark.parametrize(
        "other", [lambda m, x, flag: m.c(x), lambda m, x, flag: x.mT @ x.mT.mT * m.c.weight.sum()]
    )
    def test_a_method_that_uses_the_layer_alone_keeps_the_norm(self, other):
        assert "other()" in folded(forward=plain, other=other).kept[0].reason

    @pytest.mark.parametrize("kind", ["property", "partial", "instance"])
    def test_so_does_one_that_is_no_plain_function_of_the_class(self, kind):
        members = {
            "property": {"other": property(lambda m: m[0](torch.ones(IMAGES)))},
            "partial": {"other": functools.partialmethod(lambda m, i, x: m[i](x), 0)},
        }
        model = randomized(type("Model", (nn.Sequential,), members.get(kind, {}))(conv(), norm()))
        if kind == "instance":
            model.other = types.MethodType(lambda m, x: m[0](x), model)
        assert "other()" in fold_in_place(model, noise(*IMAGES)).kept[0].reason

    def test_methods_that_agree_or_only_set_the_model_up_do_not(self):
        def init_weights(m, std):
            nn.init.normal_(m.c.weight, std=std)
            for module in m.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.weight.data.fill_(std)

        methods = {"_step": lambda m, x: m.c(x), "again": plain, "init_weights": init_weights}
        assert folded(forward=lambda m, x, flag: m.bn(m._step(x)), **methods).folded

    def test_a_backbone_keeps_its_last_norm(self):
        model = randomized(nn.Sequential(nn.Sequential(nn.ReLU(), norm()), conv()))
        assert "the output of '0'" in fold_in_place(model, noise(*IMAGES)).kept[0].reason


@pytest.mark.parametrize(
    ("flatten", "count"),
    [
        (lambda y: y.flatten(1), 1),
        (lambda y: y.view(y.size(0), -1), 1),
        (lambda y: y.reshape(len(y), 64), 1),
        (lambda y: y.view(-1, 64), 0),
        (lambda y: y.transpose(1, 2).flatten(1), 0),
    ],
)
def test_a_reshape_must_place_the_channels_alike_for_every_size(flatten, count):
    model = Net(lambda m, x: m.fc(flatten(m.bn(x))), bn=norm(), fc=nn.Linear(64, 2))
    original = copy.deepcopy(randomized(model))
    assert len(fold_in_place(model, noise(*IMAGES)).folded) == count
    assert_close(model(noise(3, 4, 2, 8)), original(noise(3, 4, 2, 8)))


def test_code_without_source_is_named():
    report = folded(forward=eval("lambda m, x, flag: m.bn(m.c(x))"))
    assert "whose source cannot be found" in report.kept[0].reason


class TestTypes:
    def test_a_norm_that_is_also_the_cast_stays(self):
        model = randomized(nn.Sequential(Frozen(4), conv())).float()
        report = fold_in_place(model, torch.ones(IMAGES, dtype=torch.uint8))
        assert "changes the type" in report.kept[0].reason

    @pytest.mark.parametrize(("mean", "count"), [(0.5, 1), (37, 0)])
    @pytest.mark.parametrize("by_autocast", [False, True])
    def test_a_large_mean_stays_out_of_a_narrow_layer(self, mean, count, by_autocast):
        model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4)).eval()
        model[0].running_mean.fill_(mean), model[0].running_var.fill_(0.25)
        dtype = torch.float32 if by_autocast else torch.bfloat16
        with torch.autocast("cpu", torch.bfloat16, enabled=by_autocast):
            report = fold_in_place(model.to(dtype), torch.ones(2, 8, dtype=dtype))
        assert len(report.folded) == count
