"""The `numbn` command.

A subcommand is a module listed here, with a `SUMMARY`, `EXAMPLES`, `add_arguments(parser)`, and a
`run(arguments)` that returns the exit status. It may call `arguments.parser.error` on wrong usage.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import numbn

from ..fold import FoldError
from . import fold, plan, recalibrate
from .terminal import printable

__all__ = ["main"]

_COMMANDS = {"plan": plan, "fold": fold, "recalibrate": recalibrate}
_EPILOG = """\
examples:
  numbn plan model.safetensors --eps 1e-5 -o plan.json
  numbn fold model.safetensors -o folded.safetensors --plan plan.json
  numbn fold model.onnx -o folded.onnx --verify
  numbn recalibrate model.onnx -o recalibrated.onnx --data images.npy

exit status: 0 done, 1 refused, 2 wrong usage"""


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        is_silent = arguments.quiet and not getattr(arguments, "json", False)
        with redirect_stdout(io.StringIO() if is_silent else sys.stdout):
            status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as with `| head`. Python would report it again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (FoldError, ImportError, OSError, MemoryError) as error:
        print(f"numbn: {printable(_describe(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("numbn: interrupted", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="numbn",
        description="Fold a model's batch norms into its weights: exactly, or not at all.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"numbn {numbn.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.SUMMARY,
            description=command.SUMMARY,
            epilog=command.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or each new option could break a script
        )
        command.add_arguments(subparser)
        subparser.add_argument(
            "-q", "--quiet", action="store_true", help="print only errors, and any JSON asked for"
        )
        subparser.set_defaults(run=command.run, parser=subparser)
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
