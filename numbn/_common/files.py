"""Writing an output, of one file or of several, so that no one ever sees half of it."""

import errno
import os
import shutil
import signal
import stat
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path


def check_output(output: Path, *inputs: Path, force: bool) -> None:
    """Raise an OSError, before any work is done, if `output` cannot or must not be written."""
    if not output.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", str(output.parent))
    if not output.exists():
        return
    if any(path.exists() and output.samefile(path) for path in inputs):
        problem = "the output is also an input, and inputs are never changed"
    elif not output.is_file():
        problem = "the output exists and is not a regular file"
    elif not force:
        problem = "the output exists; use --force to overwrite it"
    else:
        return
    raise FileExistsError(errno.EEXIST, problem, str(output))


@contextmanager
def atomic_write(
    output: Path, repoint: Callable[[Path, Mapping[str, str]], object] | None = None
) -> Iterator[Path]:
    """Yield a path to write to. It replaces `output`, and takes its mode, if the block succeeds.

    The path has the name of `output` and lies in a hidden folder beside it, since some libraries
    choose a format by the name, store it in the file, or make temporary files of their own.

    With `repoint`, the files that the block writes beside the path are parts which the output
    names, such as shards, and they move with it. `repoint(path, names)` must write the output once
    more, to `path`, with the name of each part replaced by `names[name]`.

    A kill at any step leaves the old output whole, or the new one.
    """
    with _unwinding_on_sigterm(), _hidden_folder(output.parent) as folder:
        draft = folder / output.name
        draft.touch()
        mode = _mode(output, default=_mode(draft))
        yield draft
        parts = sorted(set(folder.iterdir()) - {draft}) if repoint else []

        # The old output may name the very files that the parts replace. So it first gives way to
        # an interim output, which names copies of the parts.
        copies: dict[str, str] = {}
        interim = folder / folder.name
        if repoint and parts and output.exists():
            for number, part in enumerate(parts):
                copies[part.name] = f"{folder.name.lstrip('.')}-{number}{part.suffix}"
                shutil.copyfile(part, folder / copies[part.name])
            repoint(interim, copies)

        for path in folder.iterdir():
            if output.exists():  # waiting for the disk is slow, but a power cut could lose both
                with path.open("rb+") as stream:
                    os.fsync(stream.fileno())
            path.chmod(_mode(output.with_name(path.name), default=mode))
        if copies:
            _move_in([folder / name for name in copies.values()], interim, output)
        _move_in(parts, draft, output)
        for name in copies.values():
            output.with_name(name).unlink()


def _move_in(parts: Sequence[Path], draft: Path, output: Path) -> None:
    """Move `parts` beside `output`, and then `draft`, which names them, onto it."""
    try:
        for part in parts:
            part.replace(output.with_name(part.name))
        draft.replace(output)
    finally:
        for part in parts:
            if draft.exists() and not part.exists():  # it has moved, and nothing names it
                output.with_name(part.name).unlink()


def _mode(path: Path, default: int = 0) -> int:
    return stat.S_IMODE(path.stat().st_mode) if path.exists() else default


@contextmanager
def _hidden_folder(parent: Path) -> Iterator[Path]:
    folder = parent / f".numbn-{os.urandom(6).hex()}"
    try:
        # Others cannot enter it. With mkdtemp's 0o700, Windows would make each file in it private,
        # and a file stays so when it moves out.
        folder.mkdir(0o744)
        yield folder
        shutil.rmtree(folder, ignore_errors=True)
    except BaseException:  # which may have interrupted the line above
        shutil.rmtree(folder, ignore_errors=True)
        raise


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Where SIGTERM would end the process at once, let the block clean up first."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = False

    def unwind(number: int, _: object) -> None:
        nonlocal received
        received = True
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
