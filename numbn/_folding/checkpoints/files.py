"""Folding a weights file into a new one."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from ..._common import check_output
from ..algebra import Array, FoldError, about
from .formats import format_of, opened, opened_unfolded
from .mappings import fold_by_plan
from .plan import PlanLike, read_plan
from .report import Report, from_json, to_json


def file(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
    plan: PlanLike,
    *,
    keep_norms: bool = False,
    force: bool = False,
) -> Report:
    """Fold the weights file `source` into the new file `output`. This is `numbn fold`.

    `plan` and `keep_norms` are as in `weights`. With None for `output`, everything is computed and
    nothing is written. An existing output is replaced only with `force`, and never in part.
    For a sharded model, `source` and `output` are indices, and the shards go beside `output`.
    """
    return fold_file(
        source, output, plan, keep_norms=keep_norms, force=force, progress=lambda _: None
    )


def fold_file(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
    plan: PlanLike,
    *,
    keep_norms: bool,
    force: bool,
    progress: Callable[[str], None],
) -> Report:
    """Do as `file`, and call `progress` with a few words at each step."""
    source, output = Path(source), None if output is None else Path(output)
    inputs = [source] if isinstance(plan, Mapping) else [source, Path(plan)]
    if output:
        if format_of(source) is not format_of(output):
            raise FoldError(f"{output}: the output keeps the input's format, {source.suffix}")
        check_output(output, *inputs, force=force)
    parsed = read_plan(plan)

    progress(f"reading {source}")
    with opened_unfolded(source) as checkpoint:
        edit, report = fold_by_plan(checkpoint, parsed, keep_norms, progress)
        if output:
            for part in checkpoint.parts_of(output, edit):
                check_output(part, *inputs, *checkpoint.parts, force=force)
            progress(f"writing {output}")
            checkpoint.write(output, edit, to_json(report))
    return report


def read_folded(path: str | os.PathLike[str]) -> tuple[dict[str, Array], Report | None]:
    """Return a file's arrays, and the record of its fold if numbn wrote it.

    The keys of a nested PyTorch checkpoint are joined by slashes: "state_dict/conv1.weight".
    """
    with opened(Path(path)) as checkpoint:
        with about(os.fspath(path)):
            record = None if checkpoint.record is None else from_json(checkpoint.record)
        return {key: checkpoint.load(key) for key in checkpoint.outlines}, record
