"""The bundled recipes, each with the files that it names."""

import re
from pathlib import Path

from gradcli.errors import InputError, suggestion

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the two folders inside the package; a checkout has them beside it.
_HOME = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_PREFIX = "../sample_models/"


def example_names() -> list[str]:
    return sorted(path.stem for path in (_HOME / "recipes").glob("*.yaml"))


def example(name: str) -> tuple[str, dict[str, bytes]]:
    """An example's recipe, and the files to put beside it by their relative paths."""
    if name not in example_names():
        raise InputError(f"--example: there is no {name!r}. {suggestion(name, example_names())}")
    text = (_HOME / "recipes" / f"{name}.yaml").read_text("utf-8")
    needed = re.findall(rf"{re.escape(_PREFIX)}([\w/.]+)", text)
    files = {file: (_HOME / "sample_models" / file).read_bytes() for file in needed}
    return text.replace(_PREFIX, "").replace(f" recipes/{name}.yaml", ""), files
