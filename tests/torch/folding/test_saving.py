"""Whatever is saved from a folded model is right in the stock one, or is refused by it."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils.fusion import fuse_conv_bn_eval  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numbn.fold  # noqa: E402
import numbn.torch  # noqa: E402

from ...folding.checkpoints.models import randomized  # noqa: E402
from .. import architectures  # noqa: E402
from .models import IMAGES, Frozen, Net, NormAct, conv, noise, norm, norms_of  # noqa: E402

X = noise(*IMAGES)


def bare():
    return conv(bias=False)


BUILDERS = {
    "with a bias": lambda: nn.Sequential(conv(), norm()),
    "without one": lambda: nn.Sequential(bare(), norm()),
    "no beta": lambda: nn.Sequential(bare(), norm(affine=False)),
    "frozen": lambda: nn.Sequential(bare(), Frozen(4)),
    "own forward": lambda: nn.Sequential(bare(), NormAct(4)),
    "through a pool": lambda: nn.Sequential(bare(), nn.AvgPool2d(2), norm()),
    "into the next": lambda: nn.Sequential(norm(), bare()),
    "from both sides": lambda: nn.Sequential(norm(), bare(), norm()),
}


def by_route(route, model, folder):
    if route == "copy":
        return numbn.torch.fold(model, X)[0]
    folded = copy.deepcopy(model)
    if route == "in place":
        numbn.torch.fold_in_place(folded, X)
        return folded
    torch.save(model.state_dict(), folder / "a.pt")
    plan = numbn.torch.plan(model, X)
    numbn.fold.file(folder / "a.pt", folder / "b.pt", plan, keep_norms=route == "file")
    return numbn.torch.load_folded(folded, folder / "b.pt")


@pytest.mark.parametrize("route", ["in place", "copy", "file"])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_lenient_load_is_right_and_a_strict_one_fails(name, route, tmp_path):
    model, stock = randomized(BUILDERS[name]()), BUILDERS[name]().double().eval()
    folded = pickle.loads(pickle.dumps(copy.deepcopy(by_route(route, model, tmp_path))))
    assert len(norms_of(folded)) == ((name, route) == ("from both sides", "file"))
    assert_close(folded(X), model(X))
    stock.load_state_dict(folded.state_dict(), strict=False)
    assert_close(stock(X), model(X))
    for source, target in ((folded, stock), (model, folded)):
        with pytest.raises(RuntimeError, match=r"key\(s\)"):
            target.load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    ("route", "model"),
    [
        ("in place", Net(lambda m, x: m.bn(m.a(x) + m.b(x)), a=bare(), b=bare(), bn=norm())),
        ("in place", Net(lambda m, x: m.bn(m.bn(m.a(x))), a=bare(), bn=norm())),
        ("in place", nn.Sequential(norm(), nn.AvgPool2d(2), norm(), bare())),
        ("file without norms", nn.Sequential(norm(), bare())),
    ],
)
def test_a_fold_that_no_neutral_norm_can_stand_for_is_refused_by_any_load(route, model, tmp_path):
    folded = by_route(route, randomized(model), tmp_path)
    assert not norms_of(folded)
    assert_close(folded(X), model(X))
    with pytest.raises(RuntimeError, match="size mismatch"):
        copy.deepcopy(model).load_state_dict(folded.state_dict(), strict=False)


def test_a_norm_after_a_concatenation_keeps_the_bias_of_each_part():
    parts = {"a": bare(), "b": conv(), "c": bare(), "bn": nn.BatchNorm2d(12)}
    model = randomized(Net(lambda m, x: m.bn(torch.cat([m.a(x), m.b(x), m.c(x)], 1)), **parts))
    folded, stock = by_route("in place", model, None), copy.deepcopy(model)
    assert not norms_of(folded)
    stock.load_state_dict(folded.state_dict(), strict=False)
    assert_close(stock(X), model(X))


def test_a_model_that_was_folded_alike_loads_the_state_strictly():
    model, other = randomized(BUILDERS["without one"]()), BUILDERS["without one"]().double().eval()
    other[1].bias.data.fill_(1)
    for each in (model, other):
        numbn.torch.fold_in_place(each, X)
    other.load_state_dict(model.state_dict())
    assert_close(other(X), model(X))


def test_the_neutral_arrays_cannot_be_folded_a_second_time():
    numbn.torch.fold_in_place(model := randomized(BUILDERS["without one"]()), X)
    with pytest.raises(AttributeError, match="eps"):
        fuse_conv_bn_eval(*model)


def test_from_pretrained_gives_the_same_logits(tmp_path):
    library = architectures.transformers()
    config = library.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model, x = randomized(library.ResNetForImageClassification(config)), noise(2, 3, 16, 16)
    expected = model(x).logits
    assert numbn.torch.fold_in_place(model, x).folded
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).double()(x).logits, expected)
