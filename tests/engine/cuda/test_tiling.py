"""How work is shared among the threads of a real card, and the indexes that they then visit."""

import itertools
import math
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numbn._engine.cuda import tiling, walking

from .variants import RESNET_50

SIZES = st.sampled_from([0, 1, 2, 3, 7, 8, 16, 49, 64, 130, 196, 1024, 4097, 50_176, 2**20])
ITEMS = st.sampled_from([(size, at) for size in (2, 4, 8) for at in (2, 4, 8, 16) if at >= size])


def visits(layout, block, thread):
    """The walk of one thread, and the first element of each pack that it loads."""
    grid, found = layout, []
    gpu = SimpleNamespace(thread_in_block=lambda: (thread, grid.threads), divide=divmod)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walking, "gpu", gpu)
        walk = walking.walk_of(grid.tiling, block, layout.lanes)
        pace, cursor = walking.start(grid.tiling, walk)
        while cursor.step < walk.steps:
            indexes, cursor = walking.advance_twice(pace, cursor)
            found += [index for index in indexes if index >= 0]
        assert found == [walking.index_at(grid.tiling, walk, step) for step in range(walk.steps)]
    return walk, found


@settings(max_examples=300)
@given(outer=SIZES, channels=SIZES.filter(bool), inner=SIZES, item=ITEMS)
def test_every_grid_can_be_launched(outer, channels, inner, item):
    layout = tiling.for_data(outer, channels, inner, *item)
    solving = tiling.for_partials(channels, layout.partials, layout.spread, layout.threads)
    for grid in (layout, solving):
        assert grid.threads in (64, 128, 256)
        assert 32 % grid.tiling.across == 0
        assert grid.places <= 64
        assert 0 < grid.blocks < 2**31 or outer * channels * inner > 2**36
    assert solving.chunks == 1
    assert layout.tiling.chunk <= 64 * layout.threads // layout.tiling.across + 8
    assert layout.lanes * item[0] <= item[1]


@pytest.mark.parametrize("itemsize", [2, 4, 8])
@pytest.mark.parametrize(
    "shape", [(3, 2, 2052), (5, 3, 49), (130, 3, 49), (1201, 3, 1), (2400, 3, 1), (20, 70, 4)]
)
def test_each_element_is_visited_once_and_for_its_own_channel(shape, itemsize):
    outer, channels, inner = shape
    layout, seen = tiling.for_data(*shape, itemsize, 16), []
    for block, thread in itertools.product(range(layout.blocks), range(layout.threads)):
        walk, packs = visits(layout, block, thread)
        for pack, lane in itertools.product(packs, range(layout.lanes)):
            slot = walk.column * layout.slots + lane % layout.slots
            assert (pack + lane) // inner % channels == slot // layout.spread % channels
            assert pack % layout.lanes == 0
            seen.append(pack + lane)
    assert sorted(seen) == list(range(outer * channels * inner))


@pytest.mark.parametrize(
    "shape",
    [(256, 3, 224**2), (16, 4096, 784), (256 * 224**2, 3, 1), (8192, 4096, 1), (1, 1, 2**25)],
)
def test_any_number_of_channels_fills_the_card_with_16_byte_accesses(shape):
    layout = tiling.for_data(*shape, 4, 16)
    assert layout.blocks * layout.threads >= 132 * 768  # what an H100 holds at 80 registers
    assert layout.lanes == 4
    assert layout.partials * 32 < 0.03 * 4 * shape[0] * shape[1] * shape[2]


@pytest.mark.parametrize("itemsize", [2, 4])
@pytest.mark.parametrize(("channels", "side"), RESNET_50)
def test_from_2_mb_each_multiprocessor_of_an_h100_has_a_block(channels, side, itemsize):
    for shape in (32, channels, side**2), (32 * side**2, channels, 1):
        is_small = math.prod(shape) * itemsize < 2e6
        assert tiling.for_data(*shape, itemsize, 16).blocks >= 132 or is_small
