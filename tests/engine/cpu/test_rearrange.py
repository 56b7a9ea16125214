"""An input that does not lie as the work needs is read where it is, or copied on all threads."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbn
from numbn._engine.arrays import NUMPY
from numbn._engine.cpu import rearrange, threads

from ...reference import Reference
from ..support import assert_close, in_order
from ..test_operations import scattered


def test_any_strides(monkeypatch):
    monkeypatch.setattr(threads, "GRAIN", 1)
    monkeypatch.setattr(threads.pool(), "grain", 1)

    @settings(max_examples=200)
    @given(st.lists(st.sampled_from([1, 2, 3, 33, 70]), min_size=1, max_size=3), st.data())
    def check(shape, data):
        dtype = data.draw(st.sampled_from(["f2", "f4", "f8"]))
        values = np.random.default_rng(0).random(shape).astype(dtype)
        target = scattered(data, np.zeros_like(values))
        rearrange(target, scattered(data, values))
        np.testing.assert_array_equal(target, values)

    check()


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
