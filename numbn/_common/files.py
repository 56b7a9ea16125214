"""Writing a file so that no one ever sees half of it."""

import errno
import os
import tempfile
from collections.abc import Iterator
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
def atomic_write(output: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `output` in one step if the block succeeds.

    The path has the name of `output` and lies in a hidden folder beside it, since some libraries
    choose a format by the name, store it in the file, or make temporary files of their own.
    """
    with tempfile.TemporaryDirectory(prefix=".numbn-", dir=output.parent) as folder:
        draft = Path(folder, output.name)
        draft.touch()
        usual_mode = draft.stat().st_mode
        yield draft
        draft.chmod(usual_mode)  # a library that renames its own temporary file leaves it private
        if output.exists():  # waiting for the disk is slow, but a power cut could now lose both
            with draft.open("rb+") as stream:
                os.fsync(stream.fileno())
        draft.replace(output)
