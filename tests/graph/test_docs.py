import re
from pathlib import Path

import pytest


def test_the_examples_run():
    pytest.importorskip("onnxruntime")
    page = (Path(__file__).parents[2] / "docs" / "graphs.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["recalibrated"] != names["model"]
