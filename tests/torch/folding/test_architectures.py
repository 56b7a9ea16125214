"""Folding the architectures of torchvision, timm and transformers, in float64."""

import copy
import json
import weakref

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numbn.torch  # noqa: E402
from numbn._cli import main  # noqa: E402

from .. import architectures  # noqa: E402
from .models import RunningNorms, noise, norms_of  # noqa: E402

PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear)
IMAGES = [(1, 3, 64, 64), (2, 3, 96, 64)]  # the example's shape, and another


def from_torchvision(name, shapes=IMAGES, **options):
    return lambda: architectures.torchvision().models.get_model(name, **options), shapes


def from_timm(name, shapes=IMAGES, **options):
    return lambda: architectures.timm().create_model(name, **options), shapes


def from_transformers(family, head, shapes=IMAGES, **options):
    def build():
        library = architectures.transformers()
        return getattr(library, family + head)(getattr(library, f"{family}Config")(**options))

    return build, shapes


def frozen_resnet():
    torchvision = architectures.torchvision()
    return torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)


def frozen_efficientnet():
    timm = architectures.timm()
    return timm.layers.freeze_batch_norm_2d(timm.create_model("test_efficientnet"))


def detr():
    library = architectures.transformers()
    backbone = library.ResNetConfig(**SMALL_RESNET, out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 3}
    return library.DetrForObjectDetection(library.DetrConfig(backbone_config=backbone, **sizes))


CLASSIFIER = "ForImageClassification"
SMALL_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}
ONLY_224 = [(1, 3, 224, 224), (2, 3, 224, 224)]
QUICK = {
    "shufflenet_v2": from_torchvision("shufflenet_v2_x0_5", num_classes=5),
    "timm test_efficientnet": from_timm("test_efficientnet"),
    "timm frozen": (frozen_efficientnet, IMAGES),
    "transformers ResNet": from_transformers("ResNet", CLASSIFIER, **SMALL_RESNET),
}
OTHERS = {
    **{
        name: from_torchvision(name)
        for name in (
            "resnet18",
            "resnext50_32x4d",
            "densenet121",
            "mobilenet_v2",
            "mobilenet_v3_small",
            "efficientnet_b0",
            "mnasnet0_5",
            "regnet_y_400mf",
        )
    },
    "googlenet": from_torchvision("googlenet", init_weights=False, aux_logits=False),
    "inception_v3": from_torchvision(
        "inception_v3", [(1, 3, 80, 80), (2, 3, 96, 112)], init_weights=False
    ),
    "lraspp": from_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "deeplabv3": from_torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "r2plus1d_18": from_torchvision("r2plus1d_18", [(1, 3, 2, 16, 16), (2, 3, 4, 16, 24)]),
    "frozen resnet18": (frozen_resnet, IMAGES),
    **{
        f"timm {name}": from_timm(name)
        for name in (
            "efficientnet_b0",
            "tf_efficientnet_lite0",
            "mobilenetv3_small_050",
            "mobilevit_xxs",
            "legacy_xception",
            "repvit_m0_9",
            "ghostnet_050",
            "resnetv2_50",
            "resnest14d",
            "res2net50_48w_2s",
            "hrnet_w18_small",
            "dla34",
            "mixnet_s",
            "repvgg_a0",
            "fastvit_t8",
            "dpn68",
            "ese_vovnet19b_dw",
        )
    },
    "timm levit_128s": from_timm("levit_128s", ONLY_224),
    "transformers MobileNetV2": from_transformers(
        "MobileNetV2", CLASSIFIER, depth_multiplier=0.25, finegrained_output=False
    ),
    "transformers Detr": (detr, IMAGES),
    "transformers MobileNetV1": from_transformers("MobileNetV1", CLASSIFIER),
    "transformers MobileViT": from_transformers("MobileViT", CLASSIFIER),
    "transformers MobileViTV2": from_transformers("MobileViTV2", CLASSIFIER, width_multiplier=0.5),
    "transformers RegNet": from_transformers("RegNet", CLASSIFIER, depths=[1, 1, 1, 1]),
    "transformers Levit": from_transformers("Levit", CLASSIFIER, ONLY_224, depths=[1, 1, 1]),
    "transformers Cvt": from_transformers("Cvt", CLASSIFIER, depth=[1, 2, 3]),
    "transformers SwiftFormer": from_transformers("SwiftFormer", CLASSIFIER),
    "transformers Segformer": from_transformers("Segformer", "ForSemanticSegmentation"),
}
EXPOSED = {"GhostNet": {"bn1"}}  # `forward_intermediates` returns its input
NO_ODD_SIZES = {"DLA", "LevitDistilled", "LevitForImageClassification"}  # even before a fold
CASES = [pytest.param(*case, id=name) for name, case in QUICK.items()]
CASES += [pytest.param(*case, id=name, marks=pytest.mark.huge) for name, case in OTHERS.items()]


def trained(build, shape):
    """Build a model with random gammas and betas, whose statistics are near those of its values.

    So the input still shows in the output, where any fault would.
    """
    model = build().double().eval()

    def randomize(norm, args):
        spread = args[0].square().mean() + 1e-3
        norm.running_var.uniform_(0.5, 2).mul_(spread)
        norm.running_mean.normal_(0, 0.3).mul_(spread.sqrt())
        norm.weight.uniform_(0.5, 1.5).mul_(torch.rand(len(norm.weight)).sub(0.2).sign())
        norm.bias.normal_(0, 0.3)

    hooks = [norm.register_forward_pre_hook(randomize) for norm in norms_of(model).values()]
    model(noise(*shape))
    for hook in hooks:
        hook.remove()
    return model


def direct_followers(model, x):
    """Name the norms that get the very tensor of a plain layer, which nothing else reads.

    Hooks tell the first, and autograd's graph the second.
    """
    model, outputs, found = copy.deepcopy(model), {}, {}

    def after_layer(layer, args, y):
        outputs[id(y)] = weakref.ref(y), y.grad_fn

    def before_norm(name, y):
        tensor, maker = outputs.get(id(y), (lambda: None, None))
        if tensor() is y and maker is y.grad_fn:
            found[name] = maker

    for module in model.modules():
        if type(module) in PLAIN or type(module).__name__ == "Conv2dSame":
            module.register_forward_hook(after_layer)
    for name, norm in norms_of(model).items():
        norm.register_forward_pre_hook(lambda _, args, name=name: before_norm(name, args[0]))
    with torch.enable_grad():
        result = torch.utils._pytree.tree_leaves(model(x.clone().requires_grad_()))
        total = sum(tensor.sum() for tensor in result)

    readers, pending = {}, [total.grad_fn]
    while pending:
        for source, _ in pending.pop().next_functions:
            readers[source] = readers.get(source, 0) + 1
            if source is not None and readers[source] == 1:
                pending.append(source)
    return {name for name, maker in found.items() if readers.get(maker, 1) == 1}


def check(folded, model, shapes, gone):
    assert norms_of(folded).keys() == norms_of(model).keys() - gone
    for shape in shapes:
        x = noise(*shape, seed=1)
        with RunningNorms() as before:
            expected = model(x)
        with RunningNorms() as after:
            found = folded(x)
        assert type(found) is type(expected)
        assert_close(found, expected, rtol=1e-9, atol=1e-9)
        assert after.count == before.count - len(gone)


def check_other_uses(folded, model, build, x, folder):
    """Compare the features, an odd size, and a stock model that loads the folded weights."""
    if hasattr(model, "save_pretrained"):
        folded.save_pretrained(folder / "saved")
        stock = type(model).from_pretrained(folder / "saved", dtype=torch.float64)
        uses = [lambda m: m(x, output_hidden_states=True)]
    else:
        stock = build().double().eval()
        stock.load_state_dict(folded.state_dict(), strict=False)
        names = [n for n in ("forward_features", "forward_intermediates") if hasattr(model, n)]
        uses = [lambda m, name=name: getattr(m, name)(x) for name in ("forward", *names)]
    if type(model).__name__ not in NO_ODD_SIZES:
        uses.append(lambda m: m(x[..., 1:, 3:]))
    for use in uses:
        expected = use(model)
        for each in (folded, stock):
            assert_close(use(each), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(("build", "shapes"), CASES)
@torch.no_grad()
def test_every_norm_after_a_layer_folds_by_both_routes(build, shapes, tmp_path, record_property):
    model, x = trained(build, shapes[0]), noise(*shapes[0])
    direct = direct_followers(model, x) - EXPOSED.get(type(model).__name__, set())
    assert direct

    folded = copy.deepcopy(model)
    report = numbn.torch.fold_in_place(folded, x)
    gone = {entry.norm for entry in report.folded}
    assert direct <= gone
    assert sorted(entry.norm for entry in report.folded + report.kept) == sorted(norms_of(model))
    check(folded, model, shapes, gone)
    check_other_uses(folded, model, build, noise(*shapes[1]), tmp_path)

    untrained = build().double().eval()
    plan = numbn.torch.plan(untrained, x)
    paired = {pair["norm"] for pair in plan["pairs"]}
    assert direct <= paired
    source, output, written = (tmp_path / name for name in ("model.pt", "folded.pt", "plan.json"))
    written.write_text(json.dumps(plan))
    torch.save(model.state_dict(), source)
    assert main(["fold", str(source), "-o", str(output), "--plan", str(written)]) == 0
    check(numbn.torch.load_folded(untrained, output), model, shapes, paired)
    record_property("norms", (len(norms_of(model)), len(direct), len(gone), len(paired)))
    source.unlink()
    output.unlink()
