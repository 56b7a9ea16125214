"""Plans from live models. Each is made for an untrained model, and used on trained weights."""

import copy
import json

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numbn.fold  # noqa: E402
import numbn.torch  # noqa: E402

from ...folding.checkpoints.models import randomized  # noqa: E402
from .models import IMAGES, Frozen, Net, conv, noise, norm, snapshot  # noqa: E402


@pytest.fixture
def planned(tmp_path):
    def make(model, shape=IMAGES):
        trained, before = randomized(copy.deepcopy(model)), snapshot(model.double().eval())
        plan = json.loads(json.dumps(numbn.torch.plan(model, noise(*shape))))
        assert snapshot(model) == before
        if plan["pairs"]:
            torch.save(trained.state_dict(), tmp_path / "model.pt")
            numbn.fold.file(tmp_path / "model.pt", tmp_path / "folded.pt", plan)
            x = noise(3, *shape[1:])
            assert_close(numbn.torch.load_folded(model, tmp_path / "folded.pt")(x), trained(x))
        return plan

    return make


def test_each_pair_has_its_own_eps_kind_groups_and_direction(planned):
    deconv = nn.ConvTranspose2d(4, 4, 3, groups=2, bias=False)
    layers = [deconv, norm(eps=0.1), nn.ReLU(), conv(groups=4), Frozen(4), nn.ReLU()]
    plan = planned(nn.Sequential(*layers, norm(eps=1e-3), conv(kernel_size=3, stride=2)))
    fields = ("layer", "norm", "eps", "kind", "groups", "direction")
    assert [tuple(pair[field] for field in fields) for pair in plan["pairs"]] == [
        ("0", "1", 0.1, "deconv", 2, "previous"),
        ("3", "4", 1e-5, "conv", 4, "previous"),
        ("7", "6", 1e-3, "conv", 1, "next"),
    ]


@pytest.mark.parametrize(
    ("order", "flatten"), [((0, 1, 2, 3), "channels_first"), ((0, 2, 3, 1), "channels_last")]
)
def test_a_flatten_has_its_order(planned, order, flatten):
    parts = {"bn": norm(), "fc": nn.Linear(64, 2)}
    plan = planned(Net(lambda m, x: m.fc(m.bn(x).permute(order).flatten(1)), **parts))
    assert plan["pairs"][0]["flatten"] == flatten


@pytest.mark.parametrize(
    "layer",
    [conv(kernel_size=3, padding=1, padding_mode="reflect"), nn.ConvTranspose2d(4, 4, 2, 1, 1)],
)
def test_a_next_layer_has_its_geometry(planned, layer):
    assert planned(nn.Sequential(norm(), layer))["pairs"][0]["direction"] == "next"


def test_a_head_that_starts_at_zero_cannot_tell_the_order(planned):
    parts = {"bn": norm(), "fc": nn.Linear(64, 2)}
    nn.init.zeros_(parts["fc"].weight)
    plan = planned(Net(lambda m, x: m.fc(m.bn(x).permute(0, 2, 3, 1).flatten(1)), **parts))
    assert "hide the order" in plan["unpaired"][0]["note"]


def test_a_layer_between_norms_takes_the_one_right_after_it(planned):
    plan = planned(nn.Sequential(norm(), conv(), norm(), norm()))
    assert [pair["norm"] for pair in plan["pairs"]] == ["2"]
    assert [entry["norm"] for entry in plan["unpaired"]] == ["0", "3"]


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda m, x: m.bn(m.pool(m.c(x))), "negative"),
        (lambda m, x: m.padded(m.bn(x)), "the shift cannot move"),
        (lambda m, x: m.bn(m.c(x) + m.padded(x)), "one norm and one layer"),
        (lambda m, x: m.fc(m.bn(x).transpose(1, 2).flatten(1)), "reshape"),
        (lambda m, x: m.bn(m.twice(x)), "several names"),
        (lambda m, x: m.c(x), "no method"),
    ],
)
def test_what_no_pair_can_state_for_all_weights_is_unpaired(planned, function, note):
    parts = {"c": conv(), "padded": conv(kernel_size=3, padding=1), "fc": nn.Linear(64, 2)}
    parts |= dict.fromkeys(("twice", "again"), conv())
    plan = planned(Net(function, **parts, pool=nn.MaxPool2d(2), bn=norm()))
    assert not plan["pairs"]
    assert note in plan["unpaired"][0]["note"]
