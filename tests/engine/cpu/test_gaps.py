"""An input whose rows lie apart is read where it is."""

import numpy as np
import pytest

import numbn
from numbn._engine.arrays import NUMPY

from ...reference import Reference
from ..support import assert_close, in_order


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["planar", "last"])
@pytest.mark.parametrize("kind", ["slice of a concatenation", "reversed", "broadcast"])
def test_a_gradient_whose_rows_lie_apart_is_not_copied(monkeypatch, rng, order, kind):
    x = in_order(rng.standard_normal((6, 5, 7, 9), np.float32), order)
    whole = in_order(rng.standard_normal((6, 12, 7, 9), np.float32), order)
    gy = whole[:, 4:9]
    if kind == "reversed":
        gy = np.flip(gy, order[: order.index(1)])
    elif kind == "broadcast":
        x, gy = np.ascontiguousarray(x), np.broadcast_to(gy[0].copy(), x.shape)
    stats = numbn.batch_norm_forward(x)[1]
    monkeypatch.setattr(type(NUMPY), "copy", None)
    found = numbn.batch_norm_backward(gy, x, None, stats)
    for actual, expected in zip(found, Reference(x, None, (1,), 1e-5).backward(gy), strict=True):
        assert_close(actual, expected)
