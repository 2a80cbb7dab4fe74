"""Writing a recipe and its files, without touching any that exist."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from gradcli.errors import InputError, listing
from gradcli.files import replacing
from gradcli.starting import examples


@dataclass(frozen=True)
class Started:
    files: list[Path]


def init(*, example: str = "digits_mlp") -> Started:
    """Copy a bundled example."""
    text, files = examples.example(example)
    contents = {Path("recipe.yaml"): text.encode()} | {Path(k): v for k, v in files.items()}
    if taken := [path for path in contents if os.path.lexists(path)]:
        raise InputError(f"{listing(taken)}: already there, so nothing was written.")
    with ExitStack() as stack:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(replacing(path)).write_bytes(content)
    return Started(list(contents))
