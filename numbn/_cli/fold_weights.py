"""`numbn fold` on a weights file, where the user states the pairs."""

import argparse
from pathlib import Path
from typing import Any

from .._folding.algebra import KINDS
from .._folding.checkpoints import VERSION, PlanLike, Report, fold_file, tidied, to_json
from .._folding.checkpoints.formats import format_of
from . import options
from .terminal import Progress, count, print_table, printable

OPTIONS = ("plan", "pair", "eps", "framework", "missing", "whole", "keep_norms")
_PAIR = "LAYER:NORM[:KIND[:GROUPS]]"


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--plan", metavar="FILE", help="the pairs, as `numbn plan` writes them")
    group.add_argument(
        "--pair",
        action="append",
        type=_pair,
        metavar=_PAIR,
        help="a layer and the norm that follows it; may be repeated. Each * in NORM stands for "
        f"what the same * matched in LAYER. KIND is one of {', '.join(KINDS)}; a deconv needs it",
    )
    options.add_norm_settings(group)
    group.add_argument(
        "--whole",
        action="store_true",
        default=None,
        help="state that a Keras weights file is no renamed shard, where numbn cannot tell",
    )
    group.add_argument(
        "--keep-norms",
        action=argparse.BooleanOptionalAction,
        help="keep the folded norms as neutral ones, so that the output fits the unchanged model "
        "(the default); or remove their arrays, for a model that has no norms",
    )


def run(arguments: argparse.Namespace) -> int:
    options.check_output_suffix(arguments, *format_of(Path(arguments.model)).suffixes)
    plan = _plan(arguments)
    with Progress(quiet=arguments.quiet) as progress:
        report = fold_file(
            arguments.model,
            arguments.output,
            plan,
            keep_norms=arguments.keep_norms is not False,
            force=arguments.force,
            progress=progress,
        )
    if arguments.json:
        print(to_json(report))
    else:
        _print_report(report, arguments.output)
    return 0


def _plan(arguments: argparse.Namespace) -> PlanLike:
    settings = {name: getattr(arguments, name) for name in ("eps", "framework", "missing", "whole")}
    if bool(arguments.plan) == bool(arguments.pair):
        arguments.parser.error("give either --plan or --pair; `numbn plan` suggests a plan")
    if arguments.plan:
        for name, value in settings.items():
            if value is not None:
                arguments.parser.error(f'--{name} goes with --pair; in a plan, edit "{name}"')
        return arguments.plan
    options.require_eps(arguments)
    return {"version": VERSION, "pairs": arguments.pair} | settings


def _pair(text: str) -> dict[str, Any]:
    parts = text.split(":")
    pair: dict[str, Any] = dict(zip(("layer", "norm", "kind", "groups"), parts, strict=False))
    groups = tidied(pair.get("groups", "1"))
    if not 2 <= len(parts) <= 4 or not all(parts):
        problem = f"expected {_PAIR}"
    elif tidied(pair.get("kind", "conv")) not in KINDS:
        problem = f"KIND must be one of {', '.join(KINDS)}"
    elif not groups.isdecimal() or int(groups) < 1:
        problem = "GROUPS must be a whole number from 1 up"
    else:
        return pair | {"groups": int(groups)}
    raise argparse.ArgumentTypeError(f"{problem}, got {text!r}")


def _print_report(report: Report, output: str | None) -> None:
    print_table(
        f"Folded {count(len(report.folded), 'norm')} ({report.framework}):",
        ("layer", "norm", "kind", "groups", "direction", "eps", "bias"),
        [
            (p.layer, p.norm, p.kind, p.groups, p.direction, p.eps, "added" if p.bias_added else "")
            for p in report.folded
        ],
    )
    print_table(f"Kept {count(len(report.kept), 'norm')}:", ("norm", "reason"), report.kept.items())
    print(printable(f"Wrote {output}.") if output else "Wrote nothing: this was a dry run.")
    if removed := sum(pair.norm_removed for pair in report.folded):
        print(
            f"The result fits the model with {count(removed, 'norm')} replaced by the identity, "
            "and a bias in each of their layers.\n"
            "Keep any activation that is inside a norm, as in timm's BatchNormAct2d.\n"
            "The result does not fit the unchanged model: for that, leave out --no-keep-norms."
        )
    else:
        print(
            "The result fits the unchanged model, for inference: its folded norms are neutral.\n"
            "For a file without them, use --no-keep-norms."
        )
