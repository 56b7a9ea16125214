"""The second launch: merge the blocks' sums, and solve each channel in float64.

Being a launch of its own, it needs no atomics or fences, and merges in the same order every time.
"""

import functools
from typing import Any

import numpy as np
from numba.cuda import types

from ..maths import Operation, Reals, Settings, formula
from . import merging
from .primitives import gpu
from .signatures import WORD, Source, pointer, record, several
from .tables import get_row, put_row, read_parameter, round_to_float32, to_float64, write_parameter
from .tiling import Tiling
from .walking import Walk, index_at, walk_of


@formula
def _zero(field: int) -> Any:
    return np.float64(0.0)


@formula
def _merge_partials(
    merge: Any, fields: tuple[int, ...], tiling: Tiling, walk: Walk, partials: Any
) -> None:
    sums: Reals = gpu.each(_zero, (), fields)
    for step in range(walk.steps):
        partial = get_row(partials, fields, index_at(tiling, walk, step))
        sums = merge(sums, partial) if step else partial
    merging.share(merge, fields, tiling.across, 1, 0, sums)


@functools.cache
def source(operation: Operation, working: str) -> Source:
    solve, reduction = operation.solve, operation.reduction
    reduces, merge = reduction is not None, reduction and reduction.merge
    fields = tuple(range(2 + reduction.size if reduction else 0))
    given_positions = tuple(range(len(operation.given)))
    result_positions = tuple(range(operation.results + operation.updated))
    coefficient_fields = tuple(range(operation.map.coefficients if operation.map else 0))
    rounded = to_float64 if working == "float64" else round_to_float32

    def kernel(
        tiling: Tiling,
        partials: Any,
        coefficients: Any,
        settings: Settings,
        given: Any,
        given_kinds: int,
        results: Any,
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
            answers, own = solve(sums, values, settings, rounded)
            gpu.each(write_parameter, (result_kinds, channel), results, result_positions, answers)
            put_row(coefficients, coefficient_fields, channel, own)

    any_float = pointer("float64")
    arguments = (
        *(record(Tiling, WORD), pointer("float64"), pointer(working)),
        record(Settings, types.float64),
        *(several(any_float, len(given_positions)), WORD),
        *(several(any_float, len(result_positions)), WORD),
    )
    return Source(f"solve_{operation.name}_{working}", kernel, arguments)
