"""Which steps an operation takes, and what each of them is told."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..maths import Names, Stage, reals
from ..work import MOST_SETTINGS, Work
from . import channels, interleaved, masks, planar, steps
from .chunks import Census, Chunk, Sweep, census_of, chunks_of, sweeps_of
from .records import Gathering, Mapping, Reducing
from .steps import ANYWHERE, CALL, SCRATCH, TABLES, Field, Member, Spot, Step, step
from .streams import Cursor, Stream, streams
from .tables import parameters, table, table_bytes
from .tiling import CACHE_LINE, MASK_BITS, Tiling

_DEEPEST = 4  # the most rows that a loop takes together
_STREAMS = 10  # of those rows, in all its inputs. Many more evict each other from L1

_DOUBLE = reals.DOUBLE.name


class Steps(NamedTuple):
    """Some steps in a row, for a group of channels as a whole or for each of its chunks."""

    steps: list[Step]
    order: int = 0  # 1 or −1 for each chunk, forwards or backwards


class Stages:
    """The steps of each phase of some work. Making them lays out the workspace."""

    def __init__(self, work: Work, tiles: Tiling) -> None:
        self._work, self._tiles, self._chunks = work, tiles, chunks_of(tiles)
        self._working, self._routines = work.working.name, work.routines
        self._loops = planar if tiles.is_planar else interleaved
        self.slots = 1 + max(operand.slot for operand in work.operands.values())
        self.room = dict.fromkeys((CALL, SCRATCH, TABLES), 0)  # the bytes that each home needs
        self.constants: list[np.ndarray] = []  # what the steps hold the addresses of
        self._reserve(CALL, 8 * (MOST_SETTINGS + self.slots))

        self.written = *work.operation.results, *work.operation.updated
        self.survey = self._survey()
        merge = self._routines.merge
        self._partials = self._table(TABLES, _DOUBLE, len(merge.gives) if merge else 0, each=True)
        mapping = self._routines.map
        self._coefficients = self._table(TABLES, self._working, len(mapping.own) if mapping else 0)
        self.reduce = self._reduce() if self._routines.terms else []
        self.solve = self._solve()
        self.map = self._map(mapping) if mapping else []

    def _survey(self) -> list[Steps]:
        work, tiles = self._work, self._tiles
        self._mask, self._flags, self._bits = "", Stream(0, 0), 0
        self._census = self._per_chunk(Census, [census_of(chunk) for chunk in self._chunks])
        if not work.operation.is_masked:
            return []
        mask, chunk = steps.array(self._word("mask")), self._per_chunk(Chunk, self._chunks)
        self._mask, self._flags, found = "bytes", Stream(self._word("mask"), work.inner), []
        if self._routines.terms:
            self._census = steps.records(Census, self._reserve(CALL, CACHE_LINE, each=True))
            found.append(step(masks.count, masks.Counting(mask, chunk, self._census, work.inner)))
        if not tiles.is_planar:
            words = self._reserve(CALL, (work.outer // tiles.repeats + 1) * MASK_BITS // 8)
            self._mask, self._flags = "bits", Stream(words.offset, MASK_BITS // 8)
            self._bits = self._constant(masks.column_bits(tiles))
            packing = masks.Packing(mask, chunk, steps.address(words), work.inner, tiles.repeats)
            found.append(step(masks.pack, packing))
        return [Steps(found, 1)] if found else []

    def _reduce(self) -> list[Steps]:
        work, tiles = self._work, self._tiles
        gauge, prepare, terms, *_ = self._routines
        assert prepare
        assert terms
        gauges = self._table(SCRATCH, self._working, len(prepare.own))
        spreading, by_column = self._by_column(gauges)
        sums = self._table(SCRATCH, _DOUBLE, len(terms.gives), tiles.columns)
        nothing = self._table(SCRATCH, _DOUBLE, 0)

        depth = min(_STREAMS // len(prepare.values), _DEEPEST)
        reducing = Reducing(
            steps.routine(prepare.routine),
            steps.routine(terms),
            self._streams(prepare.values, (), depth),
            by_column,
            self._settings(prepare, self._working),
            sums,
            tiles.spread,
            self._sweeps(depth),
            work.inner,
        )
        totals = self._table(SCRATCH, _DOUBLE, len(terms.gives))
        pivots = nothing if gauge else gauges
        gathering = Gathering(
            sums, pivots, self._census, totals, self._partials, work.inner, tiles.repeats
        )
        summing = [step(self._loops.reduce, reducing), step(self._loops.gather, gathering)]
        if gauge:
            gauging = self._solving(gauge, nothing, (), gauges)
            return [Steps([gauging, *spreading]), Steps(summing, 1)]

        x = streams(work.element, [True], self._cursor(["x"], (), repeats=1))
        sampling = channels.Sampling(x, self._census, gauges, work.inner)
        found = [step(channels.sample_pivots, sampling), *spreading, *summing]
        if self._working == _DOUBLE:
            improving = channels.Improving(self._partials, gauges)
            found += step(channels.improve_pivots, improving), *spreading, *summing
        return [Steps(found, 1)]

    def _solve(self) -> list[Steps]:
        merge, found = self._routines.merge, []
        if merge and self._tiles.chunks > 1:
            merging = channels.Merging(steps.routine(merge), self._partials, self._tiles.chunks)
            found.append(step(channels.merge, merging))

        solving = self._solving(
            self._routines.solve, self._partials, self.written, self._coefficients
        )
        return [Steps([*found, solving])]

    def _map(self, stage: Stage) -> list[Steps]:
        """It goes backwards, since what the reduction read last is still in the cache."""
        work, outputs = self._work, self._work.operation.outputs
        spreading, by_column = self._by_column(self._coefficients)
        arrays = sum(name in work.operands for name in (*stage.values, *outputs))

        def applying(is_uncached: bool, depth: int) -> Step:
            mapping = Mapping(
                steps.routine(stage.routine),
                self._streams(stage.values, outputs, depth, is_uncached),
                by_column,
                self._settings(stage, self._working),
                self._sweeps(depth),
                work.inner,
            )
            return step(self._loops.apply, mapping)

        found = [applying(False, 2 if self._tiles.is_planar or arrays > 2 else 3)]
        if self._tiles.is_uncached:
            found.insert(0, applying(True, 1))
        return [Steps(spreading), Steps(found, -1)]

    def _solving(self, stage: Stage, sums: Member, written: Names, coefficients: Member) -> Step:
        given, results = self._parameters(stage.own), self._parameters(written)
        function, settings = steps.routine(stage.routine), self._settings(stage, _DOUBLE)
        solving = channels.Solving(function, sums, given, settings, results, coefficients)
        return step(channels.solve, solving)

    def _by_column(self, by_channel: Member) -> tuple[list[Step], Member]:
        """The table as the loops want it, and the steps that make it so."""
        tiles = self._tiles
        if tiles.is_planar or tiles.spread == 1:
            return [], by_channel
        columns = self._table(SCRATCH, self._working, by_channel.kind.size, tiles.columns)
        spreading = interleaved.Spreading(by_channel, columns, tiles.inner, tiles.repeats)
        return [step(interleaved.spread, spreading)], columns

    # Members

    def _word(self, name: str) -> int:
        """Where the call keeps an array's address. An absent array borrows x's."""
        operands = self._work.operands
        return MOST_SETTINGS + operands.get(name, operands["x"]).slot

    def _cursor(self, inputs: Sequence[str], outputs: Names, repeats: int) -> Cursor:
        operands = self._work.operands
        read, written = (
            [Stream(self._word(n), operands[n].pitch * repeats) for n in names if n in operands]
            for names in (inputs, outputs)
        )
        return Cursor(self._work.inner, Stream(0, 0), 0, read, written)

    def _streams(
        self, inputs: Names, outputs: Names, depth: int, is_uncached: bool = False
    ) -> Member:
        work, cursor = self._work, self._cursor(inputs, outputs, self._tiles.repeats)
        present = [name in work.operands for name in inputs]
        cursor = cursor._replace(mask=self._flags, bits=self._bits)
        return streams(work.element, present, cursor, self._mask, depth, is_uncached)

    def _parameters(self, names: Names) -> Member:
        work = self._work
        offsets = [work.operands[name].offset if name in work.operands else 0 for name in names]
        return parameters(
            [*zip(map(self._word, names), offsets, map(work.kind_of, names), strict=True)]
        )

    def _settings(self, stage: Stage, working: str) -> Member:
        return steps.settings(working, [self._work.settings.index(name) for name in stage.settings])

    def _sweeps(self, depth: int) -> Field:
        sweeps = [sweeps_of(self._tiles, chunk, depth) for chunk in self._chunks]
        return self._per_chunk(Sweep, sweeps)

    def _per_chunk(self, record: Any, rows: Sequence[Any]) -> Field:
        words = np.array(rows, np.int64)
        return steps.records(record, Spot(ANYWHERE, self._constant(words), words.strides[0]))

    def _constant(self, array: np.ndarray) -> int:
        self.constants.append(array)
        return array.ctypes.data

    def _table(
        self, home: int, working: str, size: int, length: int = 0, *, each: bool = False
    ) -> Member:
        nbytes = table_bytes(working, size, length or self._tiles.group_size)
        return table(working, size, self._reserve(home, nbytes, each=each))

    def _reserve(self, home: int, nbytes: int, *, each: bool = False) -> Spot:
        """Room in the workspace, once or for `each` chunk."""
        nbytes = -(-nbytes // CACHE_LINE) * CACHE_LINE
        spot = Spot(home, self.room[home], nbytes * each)
        self.room[home] += nbytes * (self._tiles.chunks if each else 1)
        return spot
