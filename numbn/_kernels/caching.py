"""Compiling a kernel once, and finding it on disk ever after."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any


@functools.cache
def _fingerprint(back_end: Path) -> str:
    sources = [*sorted(Path(__file__).parent.glob("*.py")), *sorted(back_end.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def cached(jit: Callable[..., Any], function: Callable[..., Any], name: str, **options: Any) -> Any:
    """`jit(**options)(function)`, with a cache file of its own.

    Numba names the file after the function, and notices edits to that function's file alone. So
    the name gets a hash of the shared sources and of those in the function's own folder, and no
    two variants share a file to race for.
    """
    back_end = Path(function.__code__.co_filename).parent
    function.__name__ = function.__qualname__ = f"{name}_{_fingerprint(back_end)}"
    try:
        return jit(cache=True, **options)(function)
    except (RuntimeError, OSError):  # no folder to write in, or no room in it
        return jit(**options)(function)
