"""The errors that are raised when a fold is refused."""

from collections.abc import Iterator
from contextlib import contextmanager


class FoldError(ValueError):
    """A `ValueError` for a fold that was refused. The message says why."""

    __module__ = "numbn.fold"


class ShiftError(FoldError):
    """Raised when only the shift cannot be folded. `reason` is the message without its advice."""

    __module__ = "numbn.fold"

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason}. scale_into_next moves the scale alone"


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put `subject` before the message of any refusal in the block."""
    try:
        yield
    except FoldError as error:
        raise FoldError(f"{subject}: {error}") from error.__cause__
