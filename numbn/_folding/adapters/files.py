"""Graphs from file to file. An output appears whole, and only if every check has passed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..._common import atomic_write, check_output
from ..rules import Report
from .api import fold_with
from .registry import FORMATS


class GraphFile:
    """A model that was read from `path`, and the way to write another like it."""

    def __init__(self, path: Path) -> None:
        format = FORMATS[path.suffix.lower()]
        self._files, self.adapter = format.files(), format.load()
        self.path = path
        self.model, self.data_files = self._files.load(path)

    def write(self, model: Any, output: Path, *, force: bool) -> None:
        with self.writing(model, output, force=force):
            pass

    @contextmanager
    def writing(self, model: Any, output: Path | None, *, force: bool) -> Iterator[Path]:
        """Yield a draft of `model`. If the block succeeds, it becomes `output`, if any."""
        if output is None:
            with TemporaryDirectory(prefix="numbn-") as folder:
                self._save(model, draft := Path(folder, self.path.name))
                yield draft
            return
        check_output(output, self.path, *self.data_files, force=force)

        def repoint(path: Path, names: Mapping[str, str]) -> None:
            self._files.repoint(draft, path, names)

        with atomic_write(output, repoint) as draft:
            for part in self._save(model, draft):
                check_output(output.with_name(part.name), self.path, *self.data_files, force=force)
            yield draft

    def _save(self, model: Any, path: Path) -> list[Path]:
        return self._files.save(model, path, external=bool(self.data_files))


@dataclass(frozen=True)
class Outcome:
    report: Report
    written: bool
    difference: float | None  # the largest that verification found


def fold_file(
    source: Path,
    output: Path | None,
    *,
    outputs: Sequence[str] = (),
    partial: bool = False,
    freeze_initializers: bool = False,
    verify: bool = False,
    strict: bool = False,
    force: bool = False,
    progress: Callable[[str], None] = lambda step: None,
) -> Outcome:
    """Fold a graph. Write nothing if there is no `output`, or if `strict` and a norm stays."""
    if output:
        check_output(output, source, force=force)
    progress(f"reading {source}")
    file = GraphFile(source)
    progress("folding")
    folded, report = fold_with(
        file.adapter, file.model, list(outputs), partial, freeze_initializers
    )
    if (strict and report.kept) or not (output or verify):
        return Outcome(report, written=False, difference=None)

    difference = None
    progress("writing")
    with file.writing(folded, output, force=force) as draft:
        if verify:
            from .onnx.verification import Verifier

            progress("verifying")
            verifier = Verifier(file.model)
            for model in (file.model, folded):  # onnxruntime reads the files, and needs the room
                model.forget_data()
            difference = verifier.largest_difference(source, draft)
    return Outcome(report, output is not None, difference)
