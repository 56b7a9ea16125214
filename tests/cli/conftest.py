from typing import NamedTuple

import pytest

from numbn._cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def numbn(capsys, tmp_path, monkeypatch):
    """Run the command in an empty folder. Strings are split at spaces, and paths are not."""
    monkeypatch.chdir(tmp_path)

    def run(*parts):
        words = [
            w for part in parts for w in (part.split() if isinstance(part, str) else [str(part)])
        ]
        capsys.readouterr()
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run
