"""From a piece of work to its launches: a reduction if it has one, and then one for the rest."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..maths import Names, Stage
from ..work import MOST_SETTINGS, Work
from . import apply, driver, merging, reduce, solve, tickets, tiling
from .signatures import Source, Variant
from .tables import pack_kinds

# A kernel's parameter: the name of an operand, a setting or a part of the workspace, or a constant.
Parameter = str | int
Run = Callable[[int, list[int], Sequence[float], int], None]


class Launch(NamedTuple):
    source: Source
    blocks: int
    threads: int
    shared_bytes: int
    parameters: tuple[Parameter, ...]


class Schedule:
    """The launches of a piece of work whose full-size arrays are aligned to `alignment` bytes.

    The workspace holds the counters, the blocks' partial sums, and the map's coefficients.
    """

    def __init__(self, work: Work, alignment: int) -> None:
        self._work = work
        operation, outer, channels, inner, operands, _ = work
        centring, prepare, terms, merge, solving, mapping = work.routines
        itemsize = operands["x"].dtype.itemsize
        self.layout = layout = tiling.for_data(outer, channels, inner, itemsize, alignment)
        self.launches: list[Launch] = []

        if prepare and terms:
            variant, data = self._streamed(prepare)
            kernel = reduce.source(centring, prepare, terms, variant)
            shared = reduce.shared_bytes(prepare, terms, layout)
            parameters = *data, *self._given(centring), "counters", "partials"
            self.launches.append(Launch(kernel, layout.blocks, layout.threads, shared, parameters))
            if not centring and itemsize < 8:
                merge = merging.NARROW_MOMENTS

        written = *operation.results, *operation.updated
        solver = solve.Solver(merge, solving, len(written), work.working.name)
        partials = layout.partials if merge else 0
        grid = tiling.for_partials(channels, partials, layout.spread, layout.threads)
        solves = *grid.tiling, "partials", "coefficients", *self._given(solving)
        solves += self._with_kinds(written)
        solvers, shared = grid.blocks, solver.shared_bytes(grid)

        self._at_coefficients = tickets.NBYTES + 8 * partials * len(solving.values)
        self.workspace_bytes = self._at_coefficients
        self._must_zero_counters = False
        if not mapping:
            self.launches.append(
                Launch(solve.source(solver), solvers, grid.threads, shared, solves)
            )
            return

        if apply.solves_in_every_block(solver):
            solvers, shared, self.workspace_bytes = 0, 8 * layout.places * len(mapping.own), 0
        else:
            self.workspace_bytes += 8 * channels * len(mapping.own)
            self._must_zero_counters = not merge
        variant, data = self._streamed(mapping)
        kernel = apply.source(solver, mapping, variant)
        parameters = *data, *operation.outputs, *solves, solvers, "counters"
        blocks = solvers + layout.blocks
        self.launches.append(Launch(kernel, blocks, layout.threads, shared, parameters))

    def _streamed(self, stage: Stage) -> tuple[Variant, tuple[Parameter, ...]]:
        """The variant and the first parameters of a kernel that reads the full-size arrays."""
        work, layout = self._work, self.layout
        form = work.element, layout.is_planar, layout.lanes, work.operation.is_masked
        named = *stage.values, "mask", *stage.settings
        sizes = *layout.tiling, layout.spread, work.channels
        return Variant(len(stage.values), *form), (*sizes, *named)

    def _with_kinds(self, arrays: Names) -> tuple[Parameter, ...]:
        return *arrays, pack_kinds([self._work.kind_of(name) for name in arrays])

    def _given(self, stage: Stage | None) -> tuple[Parameter, ...]:
        return (*self._with_kinds(stage.own), *stage.settings) if stage else self._with_kinds(())

    def load(self) -> Run:
        """Compile the kernels for the current device, and return a function that queues them.

        It takes a stream, the operands' addresses, the settings and the workspace's address. From
        those and the constants it makes one tuple, in which each kernel finds its parameters.
        """
        work, at_coefficients = self._work, self._at_coefficients
        unused = [""] * (MOST_SETTINGS - len(work.settings))
        names = [*work.operands, *work.settings, *unused, "counters", "partials", "coefficients"]
        constants: list[int] = []

        def position(parameter: Parameter) -> int:
            if parameter in names:
                return names.index(parameter)
            constants.append(0 if isinstance(parameter, str) else parameter)  # absent arrays are 0
            return len(names) + len(constants) - 1

        steps = [(driver.prepare(*launch[:-1]), launch.parameters) for launch in self.launches]
        if self._must_zero_counters:
            steps.insert(0, (driver.zero, ("counters", tickets.NBYTES)))
        picked = [(step, operator.itemgetter(*map(position, wanted))) for step, wanted in steps]

        def queue(stream: int, addresses: list[int], settings: Sequence[float], room: int) -> None:
            parts = room, room + tickets.NBYTES, room + at_coefficients
            numbers = *addresses, *settings, *parts, *constants
            for step, pick in picked:
                step(stream, pick(numbers))

        return queue
