"""`numbn plan`."""

import argparse
import json
from pathlib import Path
from typing import Any

from .. import fold
from .._common import atomic_write, check_output
from .._folding.checkpoints.formats import SUFFIXES, format_of
from . import options
from .terminal import Progress, count, print_table, printable

SUMMARY = "suggest which norm follows which layer, as a plan for you to check"
EXAMPLES = """\
examples:
  numbn plan model.safetensors --eps 1e-5                 show the suggestions
  numbn plan model.safetensors --eps 1e-5 -o plan.json    write them, to check and to fold by"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"a weights file: {', '.join(SUFFIXES)}")
    options.add_output(parser, "the plan")
    options.add_norm_settings(parser)
    parser.add_argument(
        "--trust-names",
        action="store_true",
        help='put the likely guesses under "pairs", which are folded, and not under "unsure". An '
        "activation between a layer and its norm then gives a wrong model",
    )
    parser.add_argument("--dry-run", action="store_true", help="write nothing")
    parser.add_argument("--json", action="store_true", help="print the plan in place of tables")


def run(arguments: argparse.Namespace) -> int:
    format_of(Path(arguments.model))  # before asking for an eps that would not help
    options.require_eps(arguments)
    output = Path(arguments.output) if arguments.output and not arguments.dry_run else None
    if output:
        check_output(output, Path(arguments.model), force=arguments.force)
    with Progress(quiet=arguments.quiet) as progress:
        progress(f"reading {arguments.model}")
        plan = fold.suggest(
            arguments.model,
            eps=arguments.eps,
            framework=arguments.framework,
            missing=arguments.missing,
            trust_names=arguments.trust_names,
        )
    if output:
        with atomic_write(output) as draft:
            draft.write_text(_as_text(plan), encoding="utf-8")

    if arguments.json:
        print(_as_text(plan), end="")
    else:
        _print_plan(plan)
        print(printable(f"Wrote {output}.") if output else "Wrote nothing.")
    return 0


def _as_text(plan: dict[str, Any]) -> str:
    """Return a plan as JSON with one entry a line, which is easy to read, move and delete."""

    def spread(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        return json.dumps(value)

    fields = ",\n".join(f'  "{name}": {spread(value)}' for name, value in plan.items())
    return "{\n" + fields + "\n}\n"


def _print_plan(plan: dict[str, Any]) -> None:
    sections = {
        "pairs": ("Suggested", "pair", ("layer", "norm", "kind", "groups", "eps")),
        "unsure": ("Unsure of", "pair", ("layer", "norm", "kind", "note")),
        "unpaired": ("Found no layer for", "norm", ("norm", "note")),
    }
    if not plan["pairs"]:
        print('Put nothing under "pairs": names alone cannot prove a pair.\n')
    for section, (verb, noun, columns) in sections.items():
        rows = [[entry[column] for column in columns] for entry in plan[section]]
        print_table(f"{verb} {count(len(rows), noun)} ({plan['framework']}):", columns, rows)
    print(*plan["notes"], sep="\n")
