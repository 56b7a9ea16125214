"""`numbn recalibrate`."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from .._common import check_output
from .._folding.adapters import ONNX, GraphFile
from .._folding.algebra import Array
from . import options
from .terminal import Progress, count, printable

SUMMARY = "measure the means and variances of an ONNX model's norms again, on your data"
EXAMPLES = """\
examples:
  numbn recalibrate model.onnx -o recalibrated.onnx --data images.npy
  numbn recalibrate model.onnx -o recalibrated.onnx --data part*.npz --batch-size 64

Preprocess the samples as the model expects. Their order and the batch size do not change the
result. The model runs over them once for each norm on its longest path."""

_BATCH_SIZE = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="an .onnx file")
    options.add_output(parser, "the recalibrated model")
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        type=Path,
        required=True,
        metavar="FILE",
        help="samples along the first axis: .npz files with an array named for each "
        "input, or .npy files for a model with one input",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help=f"samples to run at once (default: the model's own if fixed, else {_BATCH_SIZE})",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.model.suffix.lower() != ONNX:
        arguments.parser.error("recalibration runs onnxruntime, so it needs an .onnx file")
    if not arguments.output:
        arguments.parser.error("name the output with -o")
    options.check_output_suffix(arguments, ONNX)
    if arguments.batch_size is not None and arguments.batch_size < 1:
        arguments.parser.error("--batch-size must be 1 or more")
    output = Path(arguments.output)
    check_output(output, arguments.model, *arguments.data, force=arguments.force)
    for path in arguments.data:
        path.stat()  # so that a mistyped last file does not waste the work on the others

    file = GraphFile(arguments.model)
    from .._folding.adapters.onnx import samples  # needs onnx, which GraphFile has asked for

    proto, used = file.model.proto, 0
    size = arguments.batch_size or samples.fixed_batch_size(proto) or _BATCH_SIZE

    def batches() -> Iterator[dict[str, Array]]:
        nonlocal used
        for path in arguments.data:
            progress(f"reading {path}")
            found = samples.load(path, proto)
            used += samples.number_in(found)
            yield from samples.split(found, size)

    with Progress(quiet=arguments.quiet) as progress:
        model = file.adapter.recalibrate(file.model, batches(), progress)
    file.write(model, output, force=arguments.force)
    print(printable(f"Recalibrated on {count(used, 'sample')}. Wrote {output}."))
    return 0
