"""What release 0.2.0 added to what users store. Nothing here may have to change."""

import pickle

import numpy as np
import pytest

import numbn

from ..processes import DATA
from ..reference import Reference
from . import samples
from .test_stored import assert_all_close

RELEASE = DATA / "releases" / "third"


def test_a_layer_keeps_its_options_and_ghosts_their_statistics():
    objects = pickle.loads((RELEASE / "objects.pickle").read_bytes())
    layer, (x, gy, gamma, _) = objects["family_layer"], samples.batch()
    assert (layer.renorm, layer.ghost, layer.allow_single) == ((3, 5), 2, True)
    halves = [
        Reference(x[at : at + 2], gamma, (1,), 1e-5).backward(gy[at : at + 2]) for at in (0, 2)
    ]
    gx, ggamma, gbeta = zip(*halves, strict=True)
    found = numbn.batch_norm_backward(gy, x, gamma, objects["ghost_stats"])
    assert_all_close(found, [np.concatenate(gx), sum(ggamma), sum(gbeta)])


def test_models_stay_fused_frozen_and_in_ghosts():
    torch = pytest.importorskip("torch")
    models = torch.load(RELEASE / "models.pt", weights_only=False)["models"]
    (row,) = numbn.torch.report(models["frozen"].train())
    assert (row.frozen, row.activation, models["frozen"].bn.training) == (True, "silu", False)
    assert (models["ghosts"].ghost, models["ghosts"].allow_single) == (1, True)
