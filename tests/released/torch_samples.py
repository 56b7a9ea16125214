"""The PyTorch models behind the recorded samples. Their pickles name the classes here."""

import copy
from collections import OrderedDict

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import numbn.torch


class Subclass(nn.BatchNorm2d):
    def describe(self):
        return "a subclass"


class AnyRank(_BatchNorm):
    def _check_input_dim(self, input):
        pass


class OwnForward(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


def conv_and_norm():
    return nn.Sequential(OrderedDict(conv=nn.Conv2d(2, 3, 3, bias=False), bn=nn.BatchNorm2d(3)))


def input_of(name):
    shape = {"1d": (4, 2), "3d": (2, 2, 3, 3, 3)}.get(name, (2, 2, 5, 5))
    return torch.arange(float(torch.Size(shape).numel())).sin().reshape(shape)


def models(folded_file):
    torch.manual_seed(0)
    convert = numbn.torch.convert
    found = {
        "1d": numbn.torch.BatchNorm1d(2),
        "2d": numbn.torch.BatchNorm2d(2, momentum=None),
        "3d": numbn.torch.BatchNorm3d(2, affine=False),
        "sync": numbn.torch.SyncBatchNorm(2),
        "converted": convert(conv_and_norm()),
        "subclass": convert(Subclass(2)),
        "synchronized subclass": convert(Subclass(2), sync=True),
        "any rank": convert(AnyRank(2)),
        "fused": convert(conv_and_norm().append(nn.SiLU()), fuse=True),
        "own forward": convert(OwnForward(2), fuse=True),
        "ghosts": numbn.torch.BatchNorm2d(2, ghost=1, allow_single=True),
        "frozen": numbn.torch.freeze(convert(conv_and_norm().append(nn.SiLU()), fuse=True)),
        "activated": nn.Sequential(
            nn.Conv2d(2, 3, 3), numbn.torch.BatchNorm2d(3, activation="gelu")
        ),
    }
    for name, model in found.items():
        model(3 * input_of(name) + 1)
        model.eval()
    found["folded"] = numbn.torch.fold(found["converted"], input_of("folded"))[0]
    found["loaded"] = numbn.torch.load_folded(conv_and_norm().eval(), folded_file)
    found["folded in place"] = copy.deepcopy(found["activated"])
    numbn.torch.fold_in_place(found["folded in place"], input_of("folded"))
    return found
