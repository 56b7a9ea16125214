"""The one exception of folding."""


class FoldError(ValueError):
    """A fold was refused. The message says why."""
