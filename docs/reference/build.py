"""Write the API reference from the docstrings: python docs/reference/build.py. It needs PyTorch."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = "numbn", "numbn.torch", "numbn.fold", "numbn.graph"
_UNSHOWN = "self", "refused"


def _paragraph(text: str) -> str:
    if text.startswith(">>>"):
        return f"```pycon\n{text}\n```"
    if not text.startswith(("Args:\n", "Attributes:\n")):
        return text
    entries = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", text, flags=re.M)
    return re.sub(r"^ +", "  ", entries, flags=re.M).replace("\n", "\n\n", 1)


def _markdown(documented: Any) -> str:
    return "\n\n".join(map(_paragraph, inspect.cleandoc(documented.__doc__).split("\n\n")))


def _signature(function: Any) -> str:
    shown = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in _UNSHOWN and not name.startswith("_")
    ]
    return re.sub(r"<class '(.+?)'>", r"\1", str(inspect.Signature(shown)))


def _entries(name: str, member: Any, level: int = 2) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    is_made_by_users = not inspect.isclass(member) or not (
        issubclass(member, tuple | Exception) or name in ("Stats", "Moments", "Report")
    )
    if is_made_by_users:
        yield f"```text\n{name}{_signature(member)}\n```"
    yield _markdown(member)
    for method in vars(member) if inspect.isclass(member) else ():
        found = getattr(member, method, None)
        is_public = method == "__call__" or not method.startswith("_")
        if is_public and inspect.isroutine(found) and found.__doc__:
            yield from _entries(f"{name}.{method}", found, level + 1)


def page(name: str) -> str:
    module = importlib.import_module(name)
    parts = ["<!-- Written by build.py. Edit the docstrings. -->", f"# `{name}`", _markdown(module)]
    for member in sorted(module.__all__, key=lambda member: (member[0].isupper(), member)):
        parts += _entries(member, getattr(module, member))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    for name in MODULES:
        Path(__file__).with_name(f"{name}.md").write_text(page(name), "utf-8")
