"""An output appears whole, or not at all."""

import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from numbn._common import atomic_write

from .stopping import stopped_at_each_step

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes and signals")


def write(folder, text):
    """Write an output of three files: a list, and the two parts that it names."""

    def write_list(path, names):
        path.write_text(f"{names['a']} {names['b']}")

    with atomic_write(Path(folder, "list"), write_list) as draft:
        write_list(draft, {"a": "a", "b": "b"})
        for name in "ab":
            draft.with_name(name).write_text(text)


def read(folder):
    names = (folder / "list").read_text().split() if (folder / "list").exists() else []
    return " ".join((folder / name).read_text() for name in names)


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@pytest.mark.parametrize("old", ["old old", ""])
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGTERM"])
def test_a_stop_at_any_step_leaves_the_old_output_or_the_new(stop, old, tmp_path):
    (folder := tmp_path / "start").mkdir()
    if old:
        write(folder, "old")
    code = f"from {__name__} import write; write('.', 'new')"
    results = stopped_at_each_step(folder, code, getattr(signal, stop), f"import {__name__}")

    assert {read(result) for result in results} == {old, "new new"}
    assert modes(results[-1]).keys() == {"list", "a", "b"}
    if stop == "SIGTERM":
        for result in results:
            assert not list(result.glob(".*"))
            assert read(result) == "new new" or modes(result) == modes(folder)


def test_a_file_keeps_its_mode_and_a_new_part_takes_that_of_the_output(tmp_path):
    write(tmp_path, "old")
    (tmp_path / "list").chmod(0o600)
    (tmp_path / "a").chmod(0o440)
    (tmp_path / "b").unlink()
    write(tmp_path, "new")
    assert modes(tmp_path) == {"list": 0o600, "a": 0o440, "b": 0o600}


def test_others_cannot_enter_the_drafts_folder(tmp_path):
    with atomic_write(tmp_path / "output"):
        (mode,) = modes(tmp_path).values()
    assert not mode & (stat.S_IXGRP | stat.S_IXOTH)


def test_a_programs_own_handler_and_other_threads_are_left_alone(tmp_path):
    with ThreadPoolExecutor() as pool:
        pool.submit(write, tmp_path, "new").result()
    assert read(tmp_path) == "new new"
    before = signal.signal(signal.SIGTERM, print)
    try:
        with atomic_write(tmp_path / "output"):
            assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, before)
