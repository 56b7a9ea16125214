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
    keep_norms: bool = True,
    force: bool = False,
) -> Report:
    """Fold the weights file `source` into the new file `output`. This is `numbn fold`.

    `plan` and `keep_norms` are as in `weights`. A file travels without its report, so by default it
    keeps its norms, as neutral ones, and fits the unchanged model in any loader.
    `numbn.torch.load_folded` takes the norms out of either kind of file.

    With None for `output`, everything is computed and nothing is written. An existing output is
    replaced only with `force`, and never in part. For a sharded model, `source` and `output` are
    indices, and the shards go beside `output`.

    What is not folded stays unchanged. The output gets a record, which is the report, and a file
    with one is not folded again. The formats are:

    - `.safetensors`, without 4-bit or 6-bit types. The record is the metadata entry `numbn`.
    - `.json`, an index of safetensors shards that are all in its folder. The new shards are named
      after `output`, whose metadata has the record. One shard of several is refused, and only
      safetensors fold as a set. A shard is known by its name or by an index beside it. One that
      has lost both looks like a whole model.
    - `.npz`, without pickled objects or bfloat16, whose type NumPy does not store. The record is in
      the comments of the zip's members.
    - `.h5`, `.hdf5` (extra `h5`): weights of nnabla, Chainer and Keras 3, without links or data in
      other files. A changed dataset loses a filter or type that might round it. The record is the
      root attribute `numbn`. HDF5 has no checksums by default, and its C library can crash on a
      file whose inner structure is corrupt. No output is written then.
    - `.pt`, `.pth`, `.bin`, `.ckpt`, `.tar` (extra `torch`): read with `weights_only=True`, and not
      TorchScript. Tensors are saved on the CPU. The record is the attribute `numbn` of the outer
      dict, which becomes an `OrderedDict`.
    - `.msgpack` (extra `flax`). It has no record, which Flax would take for a variable.

    A fold that would change a tied weight is refused. Ties are seen as shared storage in PyTorch
    files, links in HDF5, and the metadata that `safetensors.torch.save_model` writes. A tie that
    was saved as two copies cannot be seen.

    A Keras shard can end within a layer. So a layer without a bias, or a norm of two arrays, is
    refused if Keras may have saved it last, unless the plan has `"whole": true`. End the output's
    name in `.weights.h5`, or Keras reads it as another format. Load it before compiling, as its
    optimizer state is that of the original model.

    Keras finds weights by each layer's class and position. Without `keep_norms`, the norms that
    stay are therefore renumbered, or the fold is refused if the file does not show how. In a model
    with branches, put a `keras.layers.Identity()` where each folded norm was, or Keras may give
    the other layers each other's weights.

    An input is never overwritten, and a replaced file keeps its mode. An output is drafted in a
    hidden folder `.numbn-*` beside its place, which can be deleted after SIGKILL. A kill or a full
    disk leaves the old output whole or the new one, and what replaces an old one is flushed to the
    disk first. Replacing an output of several files needs room for a second copy of the new one.
    A stop midway can leave that under names like `numbn-*.safetensors`: run the command again
    before you delete those.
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
