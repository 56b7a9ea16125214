"""How work is shared among the threads of a real card, and the indexes that they then visit."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numbn._engine.cuda import tiling, walking

CARD = tiling.Limits(warp=32, threads=256, blocks=1024, rows=16)
SIZES = st.sampled_from([0, 1, 2, 3, 7, 8, 16, 49, 64, 130, 196, 1024, 4097, 50_176, 2**20])
ITEMS = st.sampled_from([(size, at) for size in (2, 4, 8) for at in (2, 4, 8, 16) if at >= size])


def visits(layout, block, thread):
    """The walk of one thread, and the first element of each pack that it loads."""
    grid, found = layout.grid, []
    gpu = SimpleNamespace(thread_in_block=lambda: (thread, grid.threads), divide=divmod)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(walking, "gpu", gpu)
        walk = walking.walk_of(grid.tiling, block, layout.lanes)
        cursor = walking.start(grid.tiling, walk)
        while cursor.left > 0:
            indexes, cursor = walking.advance(cursor)
            found += [index for index in indexes if index >= 0]
        assert found == [walking.index_at(grid.tiling, walk, step) for step in range(walk.steps)]
    return walk, found


@settings(max_examples=300)
@given(outer=SIZES, channels=SIZES.filter(bool), inner=SIZES, item=ITEMS)
def test_every_grid_can_be_launched(outer, channels, inner, item):
    layout = tiling.for_data(CARD, outer, channels, inner, *item)
    solving = tiling.for_partials(CARD, channels, layout.partials, layout.spread)
    for grid, slots in [(layout.grid, layout.slots), (solving, 1)]:
        assert grid.threads in (32, 64, 128, 256)
        assert 32 % grid.tiling.across == 0
        assert grid.shared_bytes(CARD, slots, 7) <= 48 * 1024
        assert 0 < grid.blocks < 2**31 or outer * channels * inner > 2**36
    assert layout.lanes * item[0] <= item[1]


@pytest.mark.parametrize("itemsize", [2, 4, 8])
@pytest.mark.parametrize(
    "shape", [(3, 2, 2052), (5, 3, 49), (130, 3, 49), (1201, 3, 1), (2400, 3, 1), (20, 70, 4)]
)
def test_each_element_is_visited_once_and_for_its_own_channel(shape, itemsize):
    outer, channels, inner = shape
    layout, seen = tiling.for_data(CARD, *shape, itemsize, 16), []
    for block, thread in itertools.product(range(layout.grid.blocks), range(layout.grid.threads)):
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
    layout = tiling.for_data(CARD, *shape, 4, 16)
    assert layout.grid.blocks * layout.grid.threads >= 132 * 1024  # half of an H100's threads
    assert layout.lanes == 4
    assert layout.partials * 32 < 0.03 * 4 * shape[0] * shape[1] * shape[2]
