"""Building the stand-in for NVIDIA's driver, and the ways to look inside it."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CAN_BUILD = sys.platform == "linux" and shutil.which("gcc")


@contextlib.contextmanager
def environment():
    """The variables for a process that is to take the stand-in for its driver."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("libcuda.c"), Path(folder, "libcuda.so.1")
        options = "-shared", "-fPIC", "-O1", "-Wl,-Bsymbolic,-soname,libcuda.so.1"
        subprocess.run(["gcc", *options, "-o", built, source, "-ldl", "-pthread"], check=True)
        folders = filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")])
        yield os.environ | {
            "LD_LIBRARY_PATH": os.pathsep.join(folders),
            "NUMBA_CUDA_DRIVER": str(built),
            "NUMBN_STAND_IN": "1",
        }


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


@functools.cache
def _library():
    library = ctypes.CDLL(os.environ["NUMBA_CUDA_DRIVER"])
    library.stand_in_block_at.restype = ctypes.POINTER(Block)
    return library


@contextlib.contextmanager
def watching(event, function):
    """Hand each "call" by its name, or each "launch", to a function. It gives a launch's status."""
    hook = _HOOKS[event](function)
    slot = ctypes.c_void_p.in_dll(_library(), f"stand_in_on_{event}")
    before, slot.value = slot.value, ctypes.cast(hook, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = before


def block_at(address):
    """The live allocation that holds an address, or None."""
    found = _library().stand_in_block_at(ctypes.c_size_t(address))
    return found.contents if found else None


def live_blocks():
    return ctypes.c_long.in_dll(_library(), "stand_in_live_blocks").value
