"""Real architectures, with random weights. Each library's importer skips the test without it."""

import sys
from types import ModuleType

import pytest


def torchvision():
    """Its C operators do not load beside a CPU build of PyTorch, and its models need none."""
    name = "torchvision._meta_registrations"
    sys.modules.setdefault(name, ModuleType(name))
    return pytest.importorskip("torchvision")


def timm():
    torchvision()
    return pytest.importorskip("timm")


def transformers():
    torchvision()
    return pytest.importorskip("transformers")
