"""Models that nobody wrote for numbn convert, fuse, and compute what they did."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import numbn.torch as nbt

from .architectures import timm, torchvision, transformers


def vision(name, **options):
    return lambda: getattr(torchvision().models, name)(num_classes=5, **options)


def of_timm(name, **options):
    return lambda: timm().create_model(name, num_classes=5, **options)


def of_transformers(name, **options):
    def build():
        config = getattr(transformers(), f"{name}Config")(num_labels=5, **options)
        return getattr(transformers(), f"{name}ForImageClassification")(config)

    return build


def small_regnet():
    """Its blocks are a ResNet's, and can be narrow."""
    regnet = torchvision().models.regnet
    return regnet.RegNet(regnet.BlockParams([2, 1], [8, 16], [4, 4], [1.0, 1.0], [2, 2]), 5, 8)


NARROW = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]}
QUICK = {
    "torchvision regnet": small_regnet,
    "torchvision densenet": lambda: torchvision().models.DenseNet(4, (2, 2), 8, num_classes=5),
    "timm mobilenetv3": of_timm("mobilenetv3_small_050"),
    "timm efficientnet": of_timm("test_efficientnet"),
    "transformers resnet": of_transformers("ResNet", **NARROW),
}
SLOW = {
    "torchvision mobilenet_v2": vision("mobilenet_v2", width_mult=0.1),
    **{
        f"torchvision {name}": vision(name)
        for name in [
            "resnet18",
            "efficientnet_b0",
            "mobilenet_v3_small",
            "shufflenet_v2_x0_5",
            "regnet_y_400mf",
            "densenet121",
        ]
    },
    **{
        f"timm {name}": of_timm(name)
        for name in [
            "mobilenetv3_large_100",
            "efficientnet_b0",
            "resnet10t",
            "mobilevit_xxs",
            "ghostnet_050",
            "dla46_c",
        ]
    },
    "transformers mobilenet_v2": of_transformers("MobileNetV2", depth_multiplier=0.35),
    "transformers regnet": of_transformers("RegNet", groups_width=8, **NARROW),
}
# How many norms are at no site, though only an activation reads them. DenseNet's last has its
# activation in another module, and DLA's roots have `if self.shortcut: x += ...` in between.
APART = {"torchvision densenet": 1, "torchvision densenet121": 1, "timm dla46_c": 6}


def logits(model, x):
    torch.manual_seed(1)
    return getattr(y := model(x), "logits", y)


def outcome(model, x):
    leaves = [x, *model.parameters()]
    with sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
        y = logits(model, x)
    options = {"materialize_grads": True}
    first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True, **options)
    second = torch.autograd.grad(first[0].square().sum(), leaves, **options)
    return [y], first, second, [each.double() for each in model.buffers()]


class Fusable(TorchFunctionMode):
    """Counts, in one real run, the activations that alone read a norm."""

    NAMES = ("relu", "relu6", "hardtanh", "leaky_relu", "hardswish", "silu", "gelu")

    def __init__(self):
        super().__init__()
        self.made, self.calls = {}, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        leaves = torch.utils._pytree.tree_leaves(args)
        changes_nothing = "dropout" in function.__name__ and result is args[0]
        if isinstance(result, torch.Tensor) and not changes_nothing:
            sources = [self.made[id(each)] for each in leaves if id(each) in self.made]
            call = {"name": function.__name__.strip("_"), "sources": sources, "readers": 0}
            for source in sources:
                source["readers"] += 1
            self.made[id(result)] = call
            self.calls.append((call, result))
        return result

    def count(self):
        sources = (call["sources"][0] for call, _ in self.calls if call["name"] in self.NAMES)
        return sum(each["name"] == "batch_norm" and each["readers"] == 1 for each in sources)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.huge) for n in SLOW)])
def test_a_fused_model_is_the_same_model(name):
    stock = (QUICK | SLOW)[name]().double()
    for module in stock.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
        elif isinstance(module, nn.Hardsigmoid):  # which has no second derivative
            module.forward = lambda x: nn.functional.relu6(x + 3) / 6
    ours = nbt.convert(copy.deepcopy(stock), fuse=True)
    assert list(ours.state_dict()) == list(stock.state_dict())
    x = torch.randn(3, 3, 64, 64, dtype=torch.float64, requires_grad=True)

    for training in (True, False):
        for found, expected in zip(
            *(outcome(m.train(training), x) for m in (ours, stock)), strict=True
        ):
            largest = max(each.abs().max().item() for each in expected)
            assert_close(found, expected, rtol=0, atol=1e-9 * largest)

        rows, events = nbt.report(ours), []
        with Fusable() as watched, torch.no_grad():
            logits(copy.deepcopy(stock), x)
        assert all(row.converted for row in rows)
        fused = sum(row.activation is not None for row in rows)
        assert fused == watched.count() - APART.get(name, 0) > 0
        for model in (ours, stock):
            with torch.profiler.profile() as profile:
                logits(model, x)
            events.append([event.name for event in profile.events() if event.cpu_parent is None])
        activations = [
            sum(e.removeprefix("aten::").strip("_") in Fusable.NAMES for e in each)
            for each in events
        ]
        assert activations[1] - activations[0] == fused
        assert events[0].count("numbn::Normalize") >= len(rows)
        assert "aten::batch_norm" not in events[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["torchvision densenet", "timm efficientnet"])
def test_a_fused_model_can_still_be_scripted_traced_and_pickled(name):
    stock, x = QUICK[name]().double().eval(), torch.randn(2, 3, 32, 32, dtype=torch.float64)
    ours = nbt.convert(copy.deepcopy(stock), fuse=True)
    twin = pickle.loads(pickle.dumps(ours))
    assert nbt.report(twin) == nbt.report(ours)
    for model in (torch.jit.script(ours), torch.fx.symbolic_trace(ours), twin):
        assert_close(model(x), stock(x))
