"""What a Keras file may hold. Each limit is far above what real models need."""

from ...algebra import FoldError

CONFIG_BYTES = 128 << 20
DEPTH = 200  # of the config's JSON, where a nested model takes three levels, and of HDF5's groups
NAME = 1_000  # characters


def check_declared(declared: int, file_size: int) -> None:
    """Trained weights hardly compress, so only a small file may unpack to many times its size."""
    if declared > (limit := max(1 << 30, 100 * file_size)):
        raise FoldError(
            f"it declares {declared / 2**30:,.1f} GiB of data, over the limit of "
            f"{limit / 2**30:,.1f} GiB for a file of its size"
        )


def too_deep() -> FoldError:
    return FoldError(f"its config is nested deeper than the limit of {DEPTH} levels")
