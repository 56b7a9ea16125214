"""The commands and the plan in docs/plans.md work as they stand."""

import json
import re
import shlex
from pathlib import Path

from numbn import fold

from ..folding.checkpoints.models import save, state

MANUAL = (Path(__file__).parents[2] / "docs" / "plans.md").read_text("utf-8")


def block(language):
    (text,) = re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.M | re.S)
    return text


def test_the_commands_run_in_order(numbn):
    resnet = state(conv1=(4, 3, 3, 3), bn1=4, downsample__0=(8, 4, 1, 1), downsample__1=8)
    save(Path("model.safetensors"), resnet)
    save(Path("model.pth"), resnet)
    save(Path("model.npz"), state(conv1=(4, 3, 3, 3), bn1=4, deconv2=(4, 3, 4, 4), bn2=6))
    for line in block("sh").splitlines():
        status, out, _ = numbn(*shlex.split(line)[1:])
        assert status == 0, line
        assert out.startswith(("Suggested 2 pairs", "Folded 2 norms")), line


def test_the_plan_folds(numbn):
    layers = {"conv1": (4, 3, 3, 3), "up": (4, 3, 4, 4), "fc": (5, 24)}
    save(Path("model.npz"), state(**layers, bn1=4, up_bn=6, last_bn=6))
    Path("plan.json").write_text(block("json"))
    report = json.loads(numbn("fold model.npz --plan plan.json --dry-run --json").out)
    assert [pair["eps"] for pair in report["folded"]] == [1e-3, 1e-5, 1e-3]
    fields = [*report.keys() - {"version"}, *report["folded"][0]]
    assert all(re.search(rf"`{field}`|  {field}:", fold.Report.__doc__) for field in fields)
