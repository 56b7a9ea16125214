"""Compiling a kernel once, and finding it on disk ever after."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


@functools.cache
def _sources() -> str:
    return _digest(Path(__file__).parent.rglob("*.py"))


def require_jit() -> None:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("numbn's kernels cannot run as Python: unset NUMBA_DISABLE_JIT")


def cached(jit: Callable[..., Any], function: Any, variant: object, **options: Any) -> Any:
    """`jit(**options)(function)`, which must compile at once, with cache files of its own.

    Numba names the files after the function, and notices edits to that function's file alone. So
    a copy is named for the variant and for all the engine's sources.
    """
    require_jit()
    mark = hashlib.sha256(f"{variant}{_sources()}".encode()).hexdigest()[:16]
    name = f"{function.__name__}_{mark}"
    copy = FunctionType(function.__code__, function.__globals__, name, None, function.__closure__)
    copy.__qualname__ = name
    with event.install_listener("numba:compile", _NOTICE):
        try:
            with _sealed(Path(FunctionCache(copy).cache_path), name):
                return jit(cache=True, **options)(copy)
        except (RuntimeError, OSError):  # no folder to write in, or no room in it
            return jit(**options)(copy)


class _Notice(event.Listener):
    """Tells someone at a terminal, once, why a call takes seconds."""

    is_given = False

    def on_start(self, _: Any) -> None:
        if not self.is_given and sys.stderr and sys.stderr.isatty():
            print("numbn: compiling kernels, which later runs will find cached", file=sys.stderr)
        self.is_given = True

    def on_end(self, _: Any) -> None:
        pass


_NOTICE = _Notice()


@contextlib.contextmanager
def _sealed(folder: Path, name: str) -> Any:
    """Numba would run whatever a damaged file holds. So a kernel's files have a checksum."""
    seal, pattern = folder / f"{name}.sha256", f"*.{name}-*.nb[ci]"
    files = list(folder.glob(pattern))
    found = _digest(files).encode()
    if not (seal.exists() and seal.read_bytes() == found):
        found = b""
        for path in files:
            path.unlink(missing_ok=True)
    yield
    with contextlib.suppress(OSError):  # another process may be replacing them
        if (latest := _digest(folder.glob(pattern)).encode()) != found:
            seal.write_bytes(latest)
