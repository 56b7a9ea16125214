"""`numbn fold` on a graph, which knows its own pairs."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from .._folding.adapters import ONNX, Outcome, fold_file
from ..fold import FoldError
from . import options
from .terminal import Progress, count, print_table, printable

OPTIONS = ("partial", "freeze_initializers", "verify", "strict", "outputs")


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--partial",
        action="store_true",
        help="where a whole norm cannot move, move its scale alone, through padding and ReLU",
    )
    group.add_argument(
        "--freeze-initializers",
        action="store_true",
        help="treat ONNX initializers that are also inputs as constants, and drop those inputs",
    )
    group.add_argument(
        "--verify",
        action="store_true",
        help="run both ONNX models on random inputs, and write nothing if they disagree",
    )
    group.add_argument(
        "--strict", action="store_true", help="if a norm stays, exit with 1 and write nothing"
    )
    group.add_argument(
        "--outputs",
        action="extend",
        type=lambda text: [name.strip() for name in text.split(",")],
        metavar="NAME[,NAME...]",
        help="further values that must keep their names and contents",
    )


def run(arguments: argparse.Namespace) -> int:
    source = Path(arguments.model)
    if arguments.verify and source.suffix.lower() != ONNX:
        arguments.parser.error("--verify runs onnxruntime, so it needs an ONNX model")
    if arguments.freeze_initializers and source.suffix.lower() != ONNX:
        arguments.parser.error("--freeze-initializers is for ONNX models")
    options.check_output_suffix(arguments, source.suffix.lower())
    with Progress(quiet=arguments.quiet) as progress:
        outcome = fold_file(
            source,
            Path(arguments.output) if arguments.output else None,
            outputs=arguments.outputs or (),
            partial=arguments.partial,
            freeze_initializers=arguments.freeze_initializers,
            verify=arguments.verify,
            strict=arguments.strict,
            force=arguments.force,
            progress=progress,
        )
    if arguments.json:
        extras = {"largest_difference": outcome.difference}
        print(json.dumps({"version": 1} | asdict(outcome.report) | extras, indent=2))
    else:
        _print_outcome(outcome, arguments.output)
    if arguments.strict and outcome.report.kept:
        raise FoldError(f"--strict: {count(len(outcome.report.kept), 'norm')} could not be folded")
    return 0


def _print_outcome(outcome: Outcome, output: str | None) -> None:
    folded, kept = outcome.report.folded, outcome.report.kept
    print_table(
        f"Folded {count(len(folded), 'norm')}:",
        ("norm", "into", ""),
        [(f.norm, ", ".join(f.into), "the scale alone" if f.partial else "") for f in folded],
    )
    print_table(
        f"Kept {count(len(kept), 'norm')}:", ("norm", "reason"), [(k.norm, k.reason) for k in kept]
    )
    if not folded and not kept:
        print("Found no norms.")
    if outcome.difference is not None:
        print(f"Verified on random inputs: the largest difference is {outcome.difference:.3g}.")
    print(printable(f"Wrote {output}.") if outcome.written else "Wrote nothing.")
