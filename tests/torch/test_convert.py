"""A converted model is the same model."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import numbn.torch as nbt

from .folding.models import ResNet18


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class WithFunction(nn.BatchNorm1d):
    def forward(self, x):
        return nn.functional.batch_norm(x, None, None, self.weight, self.bias, training=True).tanh()


class Grandchild(WithFunction):
    def forward(self, x):
        return WithFunction.forward(self, 2 * x)


class WithBuiltin(nn.BatchNorm1d):
    def forward(self, x):
        return self.__normalized(x).sin()

    def __normalized(self, x):
        return torch.batch_norm(x, self.weight, self.bias, None, None, True, 0.1, 1e-3, False)


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return x * self.weight


class Sized(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(5)


class WithMethod(nn.BatchNorm1d):
    def width(self):
        return self.num_features


class OfAnyRank(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, input):
        pass


def test_a_resnet_trains_as_the_original_does():
    original = ResNet18(width=16).double()
    converted = nbt.convert(copy.deepcopy(original))
    assert sum(row.converted for row in nbt.report(converted)) == 20
    images = torch.randn(20, 4, 3, 40, 40, dtype=torch.float64)
    labels = torch.randint(10, (20, 4))

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for x, y in zip(images, labels, strict=True):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), y)).backward()
            optimizer.step()
            yield loss.item()

    assert_close(list(train(converted)), list(train(original)), rtol=1e-9, atol=0)
    assert_close(converted.state_dict(), original.state_dict(), rtol=1e-9, atol=1e-10)
    assert not any(original.load_state_dict(converted.state_dict()))
    assert not any(converted.load_state_dict(original.state_dict()))


def test_parameters_hooks_and_modes_are_kept():
    model, calls = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(3)), []
    model[0].register_forward_hook(lambda *_: calls.append("hook"))
    parameters = list(model.parameters())
    assert nbt.convert(model) is model
    model(torch.randn(4, 3))
    assert calls == ["hook"]
    assert [(type(m), m.training) for m in model] == [(nn.BatchNorm1d, t) for t in (False, True)]
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))


@pytest.mark.parametrize("kind", [WithActivation, WithFunction, Grandchild, WithBuiltin])
def test_a_subclass_keeps_its_own_forward_around_numbns_kernels(kind):
    x, layer = torch.randn(4, 3), nbt.convert(nbt.convert(kind(3)))
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(twin) is kind
        y = twin(x)
        assert "numbn" in y.grad_fn.next_functions[0][0].name()
        assert_close(y, kind(3)(x))
    assert type(nbt.revert(layer)) is kind


def test_the_report_says_what_was_left_and_why():
    replaced = nn.BatchNorm1d(3)
    replaced.forward = torch.relu
    frozen = nn.Module()
    frozen.register_buffer("running_var", torch.ones(3))
    model = nn.Sequential(nn.BatchNorm1d(3), ByHand(3), replaced, frozen, nn.InstanceNorm1d(3))
    assert nbt.report(model)[0].reason == "convert has not been called on it"
    with pytest.warns(UserWarning, match="[12] is not synchronized: its") as caught:
        rows = nbt.report(nbt.convert(model, sync=True))
    assert len(caught) == 2
    assert [(row.name, row.converted) for row in rows] == [(n, n == "0") for n in "0123"]
    assert (rows[0].activation, rows[0].residual, rows[0].reason) == (None, False, None)
    assert "calls no batch norm" in rows[1].reason
    assert "replaced on the instance" in rows[2].reason
    assert str(rows).endswith("1 of 4 converted, 0 fused")


@pytest.mark.parametrize("options", [{}, {"sync": True}, {"fuse": True}], ids=str)
def test_revert_gives_back_the_classes_and_attributes_from_before(options):
    kinds = [nn.BatchNorm1d, nn.SyncBatchNorm, WithMethod, WithActivation, OfAnyRank]
    model = nn.Sequential(*(kind(3) for kind in kinds), nn.ReLU(), nn.LazyBatchNorm1d())
    before = [set(vars(module)) - {"process_group"} for module in model]
    twin = pickle.loads(pickle.dumps(nbt.convert(model[:-1], **options)))
    for each in (nbt.convert(model, **options), twin):
        assert nbt.revert(each) is each
        assert list(map(type, each[:5])) == kinds
        assert b"numbn" not in pickle.dumps(each[:6])
    assert [set(vars(module)) - {"process_group"} for module in model[:6]] == before[:6]
    model(torch.randn(4, 3))
    assert type(model[-1]) is nn.BatchNorm1d


def test_revert_leaves_a_layer_whose_activation_would_be_lost():
    with pytest.warns(UserWarning, match="0 has an activation"):
        model = nbt.revert(nn.Sequential(nbt.BatchNorm1d(3, activation="relu"), nbt.BatchNorm1d(3)))
    assert list(map(type, model)) == [nbt.BatchNorm1d, nn.BatchNorm1d]


@pytest.mark.parametrize(("sync", "ours"), [(False, WithMethod), (True, nbt.SyncBatchNorm)])
def test_other_subclasses_keep_what_they_add(sync, ours):
    layer = nbt.convert(nbt.convert(WithMethod(3)), sync=sync)
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(twin, ours)
        assert twin.width() == 3
        assert "Normalize" in twin(torch.randn(4, 3)).grad_fn.name()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sync", [False, True])
def test_a_subclass_of_the_norms_base_class_is_converted(sync):
    layer, x = nbt.convert(OfAnyRank(3), sync=sync), torch.randn(4, 3, 2, 2, 2, 2)
    assert isinstance(layer, nbt.SyncBatchNorm) == sync
    assert "Normalize" in layer(x).grad_fn.name()
    assert_close(pickle.loads(pickle.dumps(layer))(x), OfAnyRank(3)(x))


def test_lazy_and_synchronized_norms():
    model = nbt.convert(nn.Sequential(nn.LazyBatchNorm1d(), nn.SyncBatchNorm(3), nn.LayerNorm(3)))
    model(torch.randn(4, 3))
    assert list(map(type, model)) == [nn.BatchNorm1d, nn.SyncBatchNorm, nn.LayerNorm]
    assert [row.converted for row in nbt.report(model)] == [True, True]


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.SyncBatchNorm, WithMethod])
def test_a_converted_norm_keeps_its_class_and_takes_a_residual_and_a_mask(kind):
    x, residual, mask = torch.randn(6, 3), torch.randn(6, 3), torch.arange(6) < 4
    norm, expected = nbt.convert(kind(3)), nn.BatchNorm1d(3)(x[:4]) + residual[:4]
    for twin in (norm, copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        assert type(twin) is kind
        assert_close(twin(x, residual=residual, mask=mask), F.pad(expected, (0, 0, 0, 2)))


def test_opacus_objects_to_a_converted_norm():
    validators = pytest.importorskip("opacus.validators")
    stock = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU())
    ours = nbt.convert(copy.deepcopy(stock), fuse=True)
    errors = [list(map(str, validators.ModuleValidator.validate(m))) for m in (ours, stock)]
    assert errors[0] == errors[1] != []


def test_a_norm_whose_class_is_changed_later_runs_that_ones_forward():
    norm, x = nbt.convert(nn.BatchNorm1d(3)), torch.randn(4, 3)
    norm.__class__ = ByHand
    assert torch.equal(norm(x), x)
    assert not nbt.report(norm)[0].converted


@pytest.mark.parametrize("where", ["class", "instance", "buffers"])
def test_a_weight_that_is_put_in_front_of_the_parameter_is_used(where):
    norm, x, weight = nbt.convert(nn.BatchNorm1d(3)), torch.randn(4, 3), torch.full((3,), 2.0)
    if where == "class":
        norm.__class__ = type("Sharded", (nn.BatchNorm1d,), {"weight": property(lambda _: weight)})
    elif where == "instance":
        vars(norm)["weight"] = weight
    else:
        del norm.weight
        norm.register_buffer("weight", weight)
    assert_close(norm(x), 2 * nn.BatchNorm1d(3)(x))


def test_a_pickle_of_a_later_release_is_refused():
    norm = nbt.convert(nn.BatchNorm1d(3))
    norm._numbn = (2, *norm._numbn[1:])
    with pytest.raises(ValueError, match="later release"):
        pickle.loads(pickle.dumps(norm))


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, WithActivation])
def test_a_batch_that_is_skipped_does_not_count_in_a_plain_average(kind):
    norm, batches = nbt.convert(kind(2, momentum=None)), 100 + torch.randn(4, 64, 2)
    batches[0, 0] = batches[3, 0, 0] = torch.nan
    for batch in batches[:3]:
        norm(batch)
    assert_close(norm.running_mean, batches[1:3].mean((0, 1)))
    assert norm.num_batches_tracked == 2
    norm(batches[3])  # which counts for one channel, so the other can no longer be an average
    assert_close(norm.running_mean, batches[1:].mean((0, 1)), equal_nan=True)


class Decorated(nn.BatchNorm1d):
    @torch.enable_grad()
    def forward(self, x):
        return super().forward(x)


class BelowDecorated(Decorated):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("kind", [Decorated, BelowDecorated])
def test_a_forward_that_cannot_be_rewritten_is_not_passed_off_as_synchronized(kind):
    with pytest.warns(UserWarning, match="not synchronized: its own forward is decorated"):
        assert not nbt.report(nbt.convert(kind(3), sync=True))[0].converted


def test_a_group_needs_sync():
    with pytest.raises(ValueError, match="without sync=True"):
        nbt.convert(nn.BatchNorm1d(3), process_group=object())


def test_the_constructors_can_still_be_inspected():
    assert nn.utils.skip_init(nbt.BatchNorm2d, 3, activation="relu").activation == "relu"
    assert type(nbt.convert(Sized(), sync=True))().num_features == 5
