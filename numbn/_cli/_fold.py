"""`numbn fold`: the options that every kind of model shares."""

import argparse

from ..fold._formats import SUFFIXES
from . import _fold_weights, _options

SUMMARY = "fold batch norms into the layers beside them, and write a new file"
EXAMPLES = """\
examples:
  numbn fold model.safetensors -o folded.safetensors --plan plan.json
  numbn fold model.pth -o folded.pth --eps 1e-5 --keep-norms \\
        --pair '*conv*:*bn*' --pair '*downsample.0:*downsample.1'
  numbn fold model.npz -o folded.npz --eps 2e-5 --pair conv1:bn1 --pair deconv2:bn2:deconv:2"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"a weights file: {', '.join(SUFFIXES)}")
    _options.add_output(parser, "the folded model, in the same format")
    parser.add_argument("--dry-run", action="store_true", help="fold and report, but write nothing")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    _fold_weights.add_arguments(parser.add_argument_group("weights files"))


def run(arguments: argparse.Namespace) -> int:
    if arguments.dry_run:
        arguments.output = None
    elif not arguments.output:
        arguments.parser.error("name the output with -o, or use --dry-run")
    return _fold_weights.run(arguments)
