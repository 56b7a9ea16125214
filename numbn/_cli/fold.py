"""`numbn fold`: the options that every kind of model shares."""

import argparse
from pathlib import Path

from .._folding.adapters import FORMATS, holds_graph
from .._folding.algebra import FoldError
from .._folding.checkpoints.formats import SUFFIXES, format_of
from . import fold_graph, fold_weights, options

SUMMARY = "fold batch norms into the layers beside them, and write a new file"
EXAMPLES = """\
examples:
  numbn fold model.onnx -o folded.onnx --verify
  numbn fold model.keras -o folded.keras
  numbn fold frozen.pb -o folded.pb --outputs logits
  numbn fold model.safetensors -o folded.safetensors --plan plan.json
  numbn fold model.pth -o folded.pth --eps 1e-5 --no-keep-norms \\
        --pair '*conv*:*bn*' --pair '*downsample.0:*downsample.1'
  numbn fold model.npz -o folded.npz --eps 2e-5 --pair conv1:bn1 --pair deconv2:bn2:deconv:2"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"a graph or a whole Keras model ({', '.join(FORMATS)}), or a weights file "
        f"({', '.join(SUFFIXES)})",
    )
    options.add_output(parser, "the folded model, in the same format")
    parser.add_argument("--dry-run", action="store_true", help="fold and report, but write nothing")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    fold_graph.add_arguments(parser.add_argument_group("graphs"))
    fold_weights.add_arguments(parser.add_argument_group("weights files"))


def run(arguments: argparse.Namespace) -> int:
    if arguments.dry_run:
        arguments.output = None
    elif not arguments.output:
        arguments.parser.error("name the output with -o, or use --dry-run")
    model = Path(arguments.model)
    if _is_graph(model, arguments):
        _forbid(arguments, fold_weights.OPTIONS, "weights files")
        return fold_graph.run(arguments)
    format_of(model)  # before asking for pairs that would not help
    _forbid(arguments, fold_graph.OPTIONS, "graphs")
    return fold_weights.run(arguments)


def _is_graph(model: Path, arguments: argparse.Namespace) -> bool:
    suffix = model.suffix.lower()
    if suffix not in FORMATS or suffix not in SUFFIXES:
        return suffix in FORMATS
    try:
        return holds_graph(model)
    except (FoldError, OSError):  # the route that the options ask for will say what is wrong
        return not _given(arguments, fold_weights.OPTIONS)


def _given(arguments: argparse.Namespace, options: tuple[str, ...]) -> list[str]:
    return [o for o in options if getattr(arguments, o) is not arguments.parser.get_default(o)]


def _forbid(arguments: argparse.Namespace, options: tuple[str, ...], meant_for: str) -> None:
    for option in _given(arguments, options):
        arguments.parser.error(f"--{option.replace('_', '-')} is for {meant_for}")
