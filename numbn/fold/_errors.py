"""The one exception of folding."""

from collections.abc import Iterator
from contextlib import contextmanager


class FoldError(ValueError):
    """A fold was refused. The message says why."""


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put `subject` before the message of any refusal in the block."""
    try:
        yield
    except FoldError as error:
        raise FoldError(f"{subject}: {error}") from error.__cause__
