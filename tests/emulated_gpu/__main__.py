"""Run a Python program on the emulated GPU."""

import argparse
import runpy
import sys
from pathlib import Path

from . import install

parser = argparse.ArgumentParser("python -m tests.emulated_gpu", description=__doc__)
parser.add_argument("--sm", type=int, default=90, help="the architecture (default: 90)")
parser.add_argument("-m", action="store_true", help="take SCRIPT as the name of a module")
parser.add_argument("script", metavar="SCRIPT")
parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
options = parser.parse_args()

install(options.sm)
sys.argv = [options.script, *options.arguments]
if options.m:
    runpy.run_module(options.script, run_name="__main__", alter_sys=True)
else:
    sys.path.insert(0, str(Path(options.script).resolve().parent))
    runpy.run_path(options.script, run_name="__main__")
