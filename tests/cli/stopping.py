"""Stopping a program before each change that it makes to a folder."""

import itertools
import os
import shutil
import sys

import pytest

from ..processes import run_python

_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.link", "os.truncate"}


def stopped_at_each_step(folder, code, signal, imports=""):
    """Run `code` in copies of `folder`, and return them. Copy n got `signal` before change n.

    The run in the last copy reached its end. `code` may call `main`, which is the command.
    `imports` runs once, before them all.
    """
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    call = f"_run_all({str(folder)!r}, {code!r}, {int(signal)})"
    run_python(f"{imports}\nfrom {__name__} import _run_all; {call}")
    return sorted(folder.parent.glob(f"{folder.name}-step*"))


def _run_all(folder, code, signal):
    from numbn._cli import main

    for step in itertools.count():
        copy = shutil.copytree(folder, f"{folder}-step{step:03}")
        if not (child := os.fork()):
            os.chdir(copy)
            sys.dont_write_bytecode = True
            _stop_before(step, signal)
            exec(code, {"main": main})
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal:
            sys.exit(status)


def _stop_before(step, signal):
    changes = itertools.count()

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and next(changes) == step:
            os.kill(os.getpid(), signal)

    sys.addaudithook(watch)
