"""Moments of several batches merge into those of them all."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbn


def merged(device, shards, **options):
    parts = [numbn.moments(device.put(shard), **options) for shard in shards]
    whole = functools.reduce(numbn.Moments.merge, parts)
    return whole.count, device.get(whole.mean), device.get(whole.var)


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ([[], [1, 3]], (2, 2, 1)),
        ([[1, 3], []], (2, 2, 1)),
        ([[0], [2, 4]], (3, 2, 8 / 3)),
        ([[], []], (0, 0, 0)),
    ],
)
def test_shards_count_by_their_size(device, shards, expected):
    found = merged(device, [np.array(shard, float) for shard in shards], channel_axis=())
    np.testing.assert_allclose(found, expected, rtol=1e-15)


@settings(max_examples=20)
@given(cuts=st.lists(st.integers(0, 50), max_size=4), offset=st.sampled_from([0.0, 1e6, 1e12]))
def test_merging_any_split_gives_the_whole(device, cuts, offset):
    x = offset + np.random.default_rng(0).standard_normal((50, 3, 2))
    count, mean, var = merged(device, np.split(x, sorted(cuts)))
    assert count == 100
    np.testing.assert_allclose(mean, x.mean((0, 2)), rtol=1e-14, atol=1e-15)
    np.testing.assert_allclose(var, (x - offset).var((0, 2)), rtol=1e-13)


def test_only_moments_of_the_same_channels_merge(device):
    three, four = (numbn.moments(device.put(np.ones((2, n)))) for n in (3, 4))
    with pytest.raises(ValueError, match=r"channel shape \(4,\), but this has \(3,\)"):
        three.merge(four)
    with pytest.raises(TypeError, match="must be a Moments, not tuple"):
        three.merge((2, 0.0, 1.0))
