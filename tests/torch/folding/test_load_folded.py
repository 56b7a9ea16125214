"""Loading the files of `numbn fold` into models that still have their norms."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numbn.torch  # noqa: E402
from numbn import fold  # noqa: E402
from numbn.torch import load_folded  # noqa: E402

from ...folding.checkpoints.models import plan, randomized, save  # noqa: E402
from .models import (  # noqa: E402
    Frozen,
    NormAct,
    ResNet18,
    RunningNorms,
    noise,
    norms_of,
    snapshot,
    trained_resnet_18,
)

both_modes = pytest.mark.parametrize("keep_norms", [False, True])
RESNET_PAIRS = plan("*conv*:*bn*", "*downsample.0:*downsample.1")
X = noise(2, 4, 5, 5)


def build(norm=nn.BatchNorm2d, layer=nn.Conv2d, head=2):
    layers = layer(4, 4, 3, bias=False), norm(4), nn.Conv2d(4, head, 1), nn.BatchNorm2d(head)
    return nn.Sequential(*layers).double().eval()


@pytest.fixture
def folded(tmp_path):
    """Return a function that saves a checkpoint, folds it, and gives the new file."""

    def write(checkpoint, pairs=None, keep_norms=False):
        torch.save(checkpoint, tmp_path / "model.pt")
        output = tmp_path / "folded.pt"
        fold.file(tmp_path / "model.pt", output, pairs or plan("0:1"), keep_norms=keep_norms)
        return output

    return write


def refuses(model, path, message):
    before = snapshot(model)
    with pytest.raises(fold.FoldError, match=message):
        load_folded(model, path)
    assert snapshot(model) == before


@both_modes
@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt"])
def test_a_resnet_computes_what_it_did(tmp_path, suffix, keep_norms):
    trained, model = randomized(ResNet18(width=2)), ResNet18(width=2).double().eval()
    arrays = {key: tensor.numpy() for key, tensor in trained.state_dict().items()}
    source, path = save(tmp_path / f"in{suffix}", arrays), tmp_path / f"out{suffix}"
    fold.file(source, path, RESNET_PAIRS, keep_norms=keep_norms)
    assert load_folded(model, str(path)) is model
    assert not any(isinstance(m, nn.BatchNorm2d) for m in model.modules())
    assert not any(module.training for module in model.modules())
    assert_close(model(noise(2, 3, 32, 32)), trained(noise(2, 3, 32, 32)))


@pytest.mark.network
@both_modes
def test_a_trained_resnet_18_keeps_its_logits(tmp_path, keep_norms):
    (trained, source), path = trained_resnet_18(), tmp_path / "folded.safetensors"
    fold.file(source, path, RESNET_PAIRS, keep_norms=keep_norms)
    x = noise(4, 3, 224, 224).float()
    assert_close(load_folded(ResNet18().eval(), path)(x), trained(x), rtol=0, atol=1e-4)


@both_modes
@pytest.mark.parametrize("norm", [NormAct, Frozen, numbn.torch.BatchNorm2d])
def test_other_norms_keep_what_else_they_do(folded, norm, keep_norms):
    trained = randomized(build(norm))
    path = folded(trained.state_dict(), keep_norms=keep_norms)
    loaded = load_folded(build(norm), path)
    with RunningNorms() as running:
        found = loaded(X)
    assert_close(found, trained(X))
    assert running.count == len(norms_of(loaded)) == 1


def test_a_norm_with_a_hook_stays_and_passes_its_input_on(folded):
    trained, model = randomized(build()), build()
    for each in (trained, model):
        each[1].register_forward_hook(lambda norm, args, y: y * len(norm.running_var))
    assert_close(load_folded(model, folded(trained.state_dict()))(X), trained(X))


class Standardized(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight / weight.std(), bias)


class Rectified(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).relu()


class Padded(nn.Conv2d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (0, x.size(3) % 2)))


@both_modes
@pytest.mark.parametrize("layer", [Standardized, Rectified])
def test_a_layer_that_does_more_than_the_fold_took_is_refused(folded, layer, keep_norms):
    path = folded(randomized(build(layer=layer)).state_dict(), keep_norms=keep_norms)
    refuses(build(layer=layer), path, "does not just apply its weight and bias")


def test_a_layer_that_pads_first_takes_only_the_norm_after_it(folded):
    trained = randomized(build(layer=Padded))
    assert_close(
        load_folded(build(layer=Padded), path := folded(trained.state_dict()))(X), trained(X)
    )
    path.unlink()
    model = randomized(nn.Sequential(nn.BatchNorm2d(4), Padded(4, 4, 1)))
    pairs = plan(("1:0", {"kind": "conv", "direction": "next", "padding": 0}))
    refuses(model, folded(model.state_dict(), pairs), "does not just apply")


def test_an_eps_that_only_the_code_has_is_checked(folded):
    path = folded(randomized(build(Frozen)).state_dict(), plan("0:1", eps=1e-3))
    refuses(build(Frozen), path, "eps is 1e-05, but the fold took 0.001")


def test_a_module_gets_the_version_that_it_insists_on(folded):
    class Versioned(nn.Sequential):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert metadata["version"] == 1

    trained = randomized(build())
    state = {k: t for k, t in trained.state_dict().items() if "num_batches" not in k}
    assert_close(load_folded(Versioned(*build()), folded(state))(X), trained(X))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, NormAct, numbn.torch.BatchNorm2d])
def test_loading_twice_changes_nothing(folded, norm):
    trained = randomized(build(norm))
    path = folded(trained.state_dict())
    assert_close(load_folded(load_folded(build(norm), path), path)(X), trained(X))


def test_the_folded_state_dict_is_found_in_a_checkpoint(folded):
    trained = randomized(build())
    checkpoint = {"ema": build().state_dict(), "state_dict": trained.state_dict(), "step": X}
    path = folded(checkpoint, plan("state_dict/0:state_dict/1"))
    assert_close(load_folded(build(), path)(X), trained(X))


def test_two_folded_state_dicts_are_ambiguous(folded):
    path = folded({"a": build().state_dict(), "b": build().state_dict()}, plan("*/0:*/1"))
    refuses(build(), path, "several folded state dicts, 'a', 'b'")


def test_the_model_keeps_its_type_and_its_parameter_objects(folded):
    model = build().bfloat16()
    weight = model[0].weight
    load_folded(model, folded(randomized(build()).bfloat16().state_dict()))
    assert model[0].weight is weight
    assert model[0].bias.dtype == torch.bfloat16


@both_modes
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (build(head=3), "does not fit the model.*size mismatch for 2.weight"),
        (build()[:2], "Unexpected key"),
        (build().append(nn.Linear(1, 1)), "Missing key"),
        (build()[:1], "no such module"),
        (build(lambda n: nn.BatchNorm2d(n, eps=1e-3)), "eps is 0.001, but the fold took 1e-05"),
        (build(lambda n: nn.GroupNorm(2, n)), "GroupNorm is no batch norm"),
        (build(layer=nn.ConvTranspose2d), "kind is deconv, but the fold took it for conv"),
    ],
)
def test_a_model_that_does_not_fit_is_left_as_it_was(folded, model, message, keep_norms):
    refuses(model, folded(randomized(build()).state_dict(), keep_norms=keep_norms), message)


def test_a_shift_in_the_next_layer_needs_the_padding_that_the_plan_stated(folded):
    def model(**options):
        return nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding=1, **options)).double()

    trained = randomized(model(padding_mode="reflect"))
    fields = {"kind": "conv", "direction": "next", "padding": 0}
    path = folded(trained.state_dict(), plan(("1:0", fields)))
    assert_close(load_folded(model(padding_mode="reflect"), path)(X), trained(X))
    refuses(model(), path, "the shift cannot move into this conv")


def test_a_file_that_was_not_folded_is_refused(tmp_path):
    torch.save(build().state_dict(), tmp_path / "model.pt")
    refuses(build(), tmp_path / "model.pt", "no record of a fold")


def test_a_fold_of_one_side_of_a_tie_is_refused(folded):
    model = randomized(build().append(nn.Conv2d(4, 4, 3, bias=False)))
    path = folded(model.state_dict())
    model[4].weight = model[0].weight
    refuses(model, path, "ties '4.weight' to '0.weight'")


def test_a_norm_that_has_a_second_name_is_refused(folded):
    model = randomized(build().append(nn.BatchNorm2d(4)))
    path = folded(model.state_dict())
    model[4] = model[1]
    refuses(model, path, "also '4', which was not folded")
