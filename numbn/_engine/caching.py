"""Compiling a kernel once, and finding it on disk ever after."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any


@functools.cache
def _fingerprint() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def cached(jit: Callable[..., Any], function: Callable[..., Any], name: str, **options: Any) -> Any:
    """`jit(**options)(function)`, with a cache file of its own.

    Numba names the file after the function, and notices edits to that function's file alone. So
    the name gets a hash of all the engine's sources, and no
    two variants share a file to race for.
    """
    function.__name__ = function.__qualname__ = f"{name}_{_fingerprint()}"
    try:
        return jit(cache=True, **options)(function)
    except (RuntimeError, OSError):  # no folder to write in, or no room in it
        return jit(**options)(function)
