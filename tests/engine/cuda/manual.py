"""The examples of docs/cuda.md, which need CuPy or a stand-in for it."""

import re

from ...processes import ROOT


def check_examples():
    page, names = (ROOT / "docs" / "cuda.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), names)
    assert names["on_cpu"].batches == 1
    assert type(names["gx"]) is type(names["x"])
