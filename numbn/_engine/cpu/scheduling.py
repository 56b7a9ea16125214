"""Sharing an operation's steps among threads and launches."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..work import Work
from . import driver, tiling
from .driver import Call, Job, Launch, Part, Program, Stage
from .stages import Stages, Steps
from .steps import CALL, SCRATCH, TABLES


def schedule(
    work: Work, field: int, threads: int = 1, team: int = 1, parallel_for: int = 0
) -> Callable[[int, tuple[float, ...]], bool]:
    """A function of where the handles lie, and of the settings, that does the work on the first
    `threads` of a team."""
    tiles = tiling.choose(work, threads)
    stages = Stages(work, tiles)
    groups, chunks = tiles.groups, tiles.chunks
    has_results = any(name in work.operands for name in stages.written)

    # The stages of each launch, the chunks in a task, and the threads that share the tasks.
    if tiling.is_fused(tiles, threads):
        launches = [(stages.reduce + stages.solve + stages.map, chunks, team)]
    elif not (stages.reduce or has_results):  # each thread may as well solve for itself
        launches = [(stages.solve + stages.map, 1, team)]
    else:  # solving is too little work to share
        launches = [(stages.reduce, 1, team), (stages.solve, chunks, 1), (stages.map, 1, team)]

    # Each group has its own tables if they must last from launch to launch. If not, each thread.
    shared, scratch, tables = (stages.room[home] for home in (CALL, SCRATCH, TABLES))
    group_pitch, thread_pitch = (tables, 0) if len(launches) > 1 else (0, tables)
    nbytes = shared + threads * (scratch + thread_pitch) + groups * group_pitch
    owned: list[Any] = [stages.constants]

    def stored(records: Sequence[Sequence[int]]) -> int:
        owned.append(np.fromiter(itertools.chain(*records), np.int64))
        return owned[-1].ctypes.data

    def stage(each: Steps) -> Stage:
        calls = [Call(step.kernel.address, stored([step.words])) for step in each.steps]
        return Stage(stored(calls), len(calls), each.order)

    def launch(found: list[Steps], per_task: int, count: int, groups: int = groups) -> Launch:
        tasks, busy = groups * chunks // per_task, min(count, threads)
        ends = [min(tasks * n // busy, tasks) for n in range(count + 1)]
        homes = (shared + n * scratch for n in range(count))
        first = shared + threads * scratch
        parts = [
            Part(ends[n], ends[n + 1], home, first + n * thread_pitch)
            for n, home in enumerate(homes)
        ]
        steps = [stage(each) for each in found if each.steps]
        sizes = work.channels, tiles.group_size, group_pitch
        job = Job(stored(steps), len(steps), chunks, per_task, found is stages.map, *sizes)
        return Launch(stored([job]), stored(parts), count)

    ready = [launch(*each) for each in launches if each[0]]
    if stages.survey:
        is_large = chunks > 1 and work.outer * work.inner >= tiling.CHUNK
        ready.insert(0, launch(stages.survey, 1, team if is_large else 1, groups=1))
    handles = stages.slots, field, id(None)
    program = Program(
        driver.worker().address, parallel_for, nbytes, *handles, stored(ready), len(ready)
    )
    run = functools.partial(driver.runner(), stored([program]))
    vars(run)["owned"] = owned  # it holds only their addresses
    return run
