"""What the CPU's caches are good for. No result's bits depend on anything here."""

from pathlib import Path

from .vectors import cpu_has


def _size(level: int, usual: int) -> int:
    """A cache's size in bytes, or the `usual` one where Linux does not say."""
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size").read_text("ascii")
        return int(size.removesuffix("K\n")) << 10
    except (OSError, ValueError):
        return usual


L2, L3 = _size(2, 1 << 20), _size(3, 32 << 20)

# A core of a Xeon gets little more from its L3 than from memory. From Ice Lake on, it even writes
# past the cache faster than into the L3. Only AMD has SSE4a.
HAS_FAR_L3 = cpu_has("avx512bw") and not cpu_has("sse4a")
_STREAMS_FAST = HAS_FAR_L3 and cpu_has("avx512vbmi2")


def for_a_group() -> int:
    """The bytes that a thread can read, and then read again at little cost."""
    return (L2 if HAS_FAR_L3 else L3) // 3


def for_a_call(threads: int) -> int:
    """The bytes of a call's arrays from which its outputs are better written past the cache."""
    overflow = L3 * 3 // 4
    return min(overflow, 5 * L2 * threads // 4) if _STREAMS_FAST else overflow
