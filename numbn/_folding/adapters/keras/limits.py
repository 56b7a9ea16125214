"""What a Keras file may hold. Each limit is far above what real models need."""

from ...algebra import FoldError

CONFIG_BYTES = 128 << 20
DEPTH = 200  # of the config's JSON, where a nested model takes three levels, and of HDF5's groups
NAME = 1_000  # characters


def too_deep() -> FoldError:
    return FoldError(f"its config is nested deeper than the limit of {DEPTH} levels")
