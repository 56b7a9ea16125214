"""Options that several subcommands share."""

import argparse
from pathlib import Path

from .._folding.checkpoints import MISSING, is_eps, tidied
from .._folding.checkpoints.naming import FRAMEWORKS

_USUAL_EPS = "usually 1e-5, but 2e-5 in Chainer and 1e-3 in Keras"


def add_output(parser: argparse._ActionsContainer, what: str) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help=f"where to write {what}")
    parser.add_argument("--force", action="store_true", help="overwrite an existing output")


def check_output_suffix(arguments: argparse.Namespace, *suffixes: str) -> None:
    if arguments.output and Path(arguments.output).suffix.lower() not in suffixes:
        arguments.parser.error(
            f"the output has the model's format, so must end in {' or '.join(suffixes)}"
        )


def add_norm_settings(parser: argparse._ActionsContainer) -> None:
    """Add the options that say what a weights file does not."""
    parser.add_argument("--eps", type=_eps, help=f"the norms' eps: {_USUAL_EPS}")
    parser.add_argument(
        "--framework",
        type=tidied,
        choices=FRAMEWORKS,
        help="whose names and layouts (default: by the names)",
    )
    parser.add_argument(
        "--missing",
        type=tidied,
        choices=MISSING,
        help="what Keras norms with three arrays lack: gamma (scale=False) or beta (center=False)",
    )


def require_eps(arguments: argparse.Namespace) -> None:
    if arguments.eps is None:
        arguments.parser.error(
            f"--eps is required, as a weights file does not hold it. Take it from the model's "
            f"code: {_USUAL_EPS}"
        )


def _eps(text: str) -> float:
    try:
        if is_eps(eps := float(text)):
            return eps
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, such as 1e-5, got {text!r}")
