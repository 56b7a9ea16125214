"""The second launch: merge the blocks' sums, and solve each channel in float64.

Being a launch of its own, it needs no atomics or fences, and merges in the same order every time.
"""

import functools

import numpy as np
from numba.cuda import types

from ..maths import Real, Reals, Routine, Stage
from . import merging
from .primitives import device_function, gpu
from .signatures import WORD, Pointer, Pointers, Source, pointer, record, several
from .tables import get_row, member, put_row, read_parameter, write_parameter
from .tiling import Tiling
from .walking import Walk, index_at, walk_of


@device_function
def _zero(field: int) -> Real:
    return np.float64(0.0)


@device_function
def _merge_partials(
    merge: Routine, fields: tuple[int, ...], tiling: Tiling, walk: Walk, partials: Pointer
) -> None:
    sums: Reals = gpu.each(_zero, (), fields)
    for step in range(walk.steps):
        partial = get_row(partials, fields, index_at(tiling, walk, step))
        sums = gpu.run(merge, sums, partial) if step else partial
    merging.share(merge, fields, tiling.across, 1, 0, sums)


@functools.cache
def source(merge: Routine | None, stage: Stage, written: int, working: str) -> Source:
    """The first `written` values that the stage gives go to arrays. The rest are coefficients."""
    function, reduces = stage.routine, merge is not None
    fields, given_positions = tuple(range(len(stage.values))), tuple(range(len(stage.own)))
    result_positions = tuple(range(written))
    coefficient_fields = tuple(range(len(function.gives) - written))

    def solve(
        tiling: Tiling,
        partials: Pointer,
        coefficients: Pointer,
        settings: Reals,
        given: Pointers,
        given_kinds: int,
        results: Pointers,
        result_kinds: int,
    ) -> None:
        walk = walk_of(tiling, gpu.block_in_grid()[0], 1)
        if reduces:
            _merge_partials(merge, fields, tiling, walk, partials)
            gpu.barrier()

        thread, channel = gpu.thread_in_block()[0], walk.column
        if thread < tiling.across and channel < tiling.columns:
            sums = merging.collect(merge, fields, tiling.across, thread) if reduces else ()
            values = gpu.each(read_parameter, (given_kinds, channel), given, given_positions)
            found = gpu.run(function, sums, values, settings)
            answers = gpu.each(member, (found, 0), result_positions)
            gpu.each(write_parameter, (result_kinds, channel), results, result_positions, answers)
            own = gpu.each(member, (found, written), coefficient_fields)
            put_row(coefficients, coefficient_fields, channel, own)

    any_float = pointer("float64")
    arguments = (
        *(record(Tiling, WORD), pointer("float64"), pointer(working)),
        several(types.float64, len(stage.settings)),
        *(several(any_float, len(given_positions)), WORD),
        *(several(any_float, written), WORD),
    )
    return Source(f"solve_{function.name}_{written}_{working}", solve, arguments)
