"""Building and loading the stand-in for NVIDIA's driver, and the ways to look inside it."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CAN_BUILD = sys.platform == "linux" and bool(shutil.which("gcc"))

_HERE = Path(__file__).parent
# Symbols are bound inside the library, and no product is fused with a sum unless the PTX says so.
_OPTIONS = "-shared", "-fPIC", "-O1", "-ffp-contract=off", "-fno-semantic-interposition"
_LINKING = "-Wl,-Bsymbolic,-soname,libcuda.so.1", "-ldl", "-lm", "-pthread"


@functools.cache
def built():
    """The path of the library, which is compiled once for each state of its sources."""
    sources = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.[ch]")))
    path = _HERE / "__pycache__" / f"libcuda-{hashlib.sha256(sources).hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        command = ["gcc", *_OPTIONS, "-o", unfinished, *_HERE.glob("*.c"), *_LINKING]
        subprocess.run(command, check=True)
        unfinished.replace(path)
    return path


class Block(ctypes.Structure):
    _fields_ = (("start", ctypes.c_size_t), ("size", ctypes.c_size_t), ("device", ctypes.c_int))


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("device", ctypes.c_int),
        ("target", ctypes.c_int),  # that the code was compiled for, as 90 for sm_90
        ("stream", ctypes.c_size_t),
        ("parameters", ctypes.POINTER(ctypes.c_size_t)),
    )


_HOOKS = {
    "call": ctypes.CFUNCTYPE(None, ctypes.c_char_p),
    "launch": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Launch)),
}
_kept = []  # C holds the hooks' addresses


@functools.cache
def library():
    """Once it is loaded, whoever asks for libcuda.so.1 gets it."""
    loaded = ctypes.CDLL(str(built()), ctypes.RTLD_GLOBAL)
    loaded.stand_in_block_at.restype = ctypes.POINTER(Block)
    return loaded


def set_capabilities(*capabilities):
    """Of the two devices, as 90 for sm_90."""
    (ctypes.c_int * 2).in_dll(library(), "stand_in_capabilities")[:] = capabilities


def _slot(event):
    return ctypes.c_void_p.in_dll(library(), f"stand_in_on_{event}")


def watch(event, function):
    """Hand each "call" by its name, or each "launch", to a function, or with None to nobody.

    What the function returns for a launch is that launch's status.
    """
    _kept.append(_HOOKS[event](function) if function else None)
    _slot(event).value = ctypes.cast(_kept[-1], ctypes.c_void_p).value


@contextlib.contextmanager
def watching(event, function):
    before = _slot(event).value
    watch(event, function)
    try:
        yield
    finally:
        _slot(event).value = before


@contextlib.contextmanager
def calls():
    """A list of the names of the driver's functions that are called meanwhile."""
    gc.collect()  # compiling leaves cycles, which keep a first call's arrays from their pool
    names = []
    with watching("call", lambda name: names.append(name.decode())):
        yield names


@contextlib.contextmanager
def capturing(stream):
    """Hold the driver to the rules of a graph capture on a stream. Launches still run at once."""
    captured = ctypes.c_void_p.in_dll(library(), "stand_in_captured")
    captured.value = stream
    try:
        yield
    finally:
        captured.value = None


def block_at(address):
    """The live allocation that holds an address, or None."""
    found = library().stand_in_block_at(ctypes.c_size_t(address))
    return found.contents if found else None


def live_blocks():
    return ctypes.c_long.in_dll(library(), "stand_in_live_blocks").value
