"""Merging the blocks' sums and solving each channel in float64, in the same order every time.

This is a kernel of its own for an operation that has no map. Otherwise it is a part of `apply`'s.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ..maths import Routine, Stage
from . import intrinsics as gpu
from . import merging
from .intrinsics import device_function
from .signatures import TILING, WORD, Pointer, Pointers, Source, pointer, record, several
from .tables import Given, get_row, given_type, member, put_row, run_on_channel, write_parameter
from .tiling import WARP, Layout, Tiling
from .walking import index_at, walk_of

_AT_ROWS = 8  # in shared memory, after a block's ticket


class Arguments(NamedTuple):
    tiling: Tiling  # of the partial sums
    partials: Pointer
    coefficients: Pointer
    given: Given
    results: Pointers
    result_kinds: int


class Solver(NamedTuple):
    """What the solve is compiled for."""

    merge: Routine | None
    stage: Stage
    written: int  # how many of the stage's values go to arrays. The rest are the map's coefficients
    working: str

    def __str__(self) -> str:
        names = [each.name for each in (self.merge, self.stage.routine) if each]
        return "_".join([*names, str(self.written), self.working])

    @property
    def arguments(self) -> Any:
        """The type of its Arguments."""
        tables = pointer("float64"), pointer(self.working)
        results = several(pointer("float64"), self.written)
        return record(Arguments, TILING, *tables, given_type(self.stage), results, WORD)

    def shared_bytes(self, layout: Layout) -> int:
        return _AT_ROWS + 8 * layout.threads // WARP * layout.places * len(self.stage.values)


@functools.cache
def block_function(solver: Solver) -> Callable[[Arguments, int], None]:
    """What a block does, from the kernel's arguments and the block's number."""
    merge, stage, written, _ = solver
    function, reduces = stage.routine, merge is not None
    fields, positions = tuple(range(len(stage.values))), tuple(range(len(stage.own)))
    no_sums, result_positions = (0.0,) * len(fields), tuple(range(written))
    coefficient_fields = tuple(range(len(function.gives) - written))

    @device_function
    def solve_block(arguments: Arguments, block: int) -> None:
        tiling, partials, coefficients, given, results, result_kinds = arguments
        walk, sums = walk_of(tiling, block, 1), no_sums
        if reduces:
            for step in range(walk.steps):
                partial = get_row(partials, fields, index_at(tiling, walk, step))
                sums = gpu.run(merge, sums, partial) if step else partial
            merging.share(merge, _AT_ROWS, tiling.across, 1, 0, sums)
            gpu.barrier()

        channel = walk.column
        if gpu.thread_in_block()[0] < tiling.across and channel < tiling.columns:
            if reduces:
                with_sums = min(tiling.length, walk.stride) * tiling.across
                warps = gpu.divide(with_sums + WARP - 1, WARP)[0]
                sums = merging.collect(merge, _AT_ROWS, warps, tiling.across, no_sums)
            found = run_on_channel(function, given, positions, channel, sums)
            answers = gpu.each(member, (found, 0), result_positions)
            gpu.each(write_parameter, (result_kinds, channel), results, result_positions, answers)
            own = gpu.each(member, (found, written), coefficient_fields)
            put_row(coefficients, coefficient_fields, channel, own)

    return solve_block


@functools.cache
def source(solver: Solver) -> Source:
    solve_block = block_function(solver)

    def solve(arguments: Arguments) -> None:
        solve_block(arguments, gpu.block_in_grid()[0])

    return Source(f"solve_{solver}", solve, (solver.arguments,))
