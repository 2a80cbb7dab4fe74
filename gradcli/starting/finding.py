"""Finding models and data among the user's files, without running any of them."""

import ast
import shlex
from contextlib import suppress
from pathlib import Path

from gradcli.errors import InputError, listing
from gradcli.recipe.decoding import user_path

_DATA = (".csv", ".tsv", ".parquet", ".jsonl", ".npz")


def model_names(file: Path) -> list[str]:
    """The classes in a Python file that have a `forward` and are not part of another."""
    with suppress(OSError, SyntaxError, ValueError):
        body = ast.parse(file.read_bytes()).body
        classes = [node for node in body if isinstance(node, ast.ClassDef) and _is_module(node)]
        used = {
            part.id
            for node in classes
            for part in ast.walk(node)
            if isinstance(part, ast.Name) and part.id != node.name
        }
        return [node.name for node in classes if node.name not in used]
    return []


def only_model(file: str) -> str:
    """`FILE.py:NAME` for a file that holds one model."""
    names = model_names(user_path(file))
    if len(names) != 1:
        found = f" It holds {listing(names)}." if names else ""
        raise InputError(f"--model {file}: name the class or function, as in {file}:NAME.{found}")
    return f"{file}:{names[0]}"


def likely_command(model: str | None, data: str | None) -> str | None:
    """`gradcli init` completed from the working directory; None if that holds nothing of use."""
    scripts = sorted(Path().glob("*.py"))
    models = [f"{file}:{name}" for file in scripts for name in model_names(file)]
    files = sorted((*Path().glob("*"), *Path().glob("data/*")), key=lambda f: "train" not in f.name)
    tables = [str(file) for file in files if file.suffix.lower() in _DATA]
    if not (model or data or models or tables):
        return None
    model, data = model or [*models, "FILE.py:NAME"][0], data or [*tables, "FILE"][0]
    return shlex.join(["gradcli", "init", "--model", model, "--data", data])


def _is_module(node: ast.ClassDef) -> bool:
    methods = [part.name for part in node.body if isinstance(part, ast.FunctionDef)]
    return "forward" in methods or any(
        ast.unparse(b).startswith(("nn.", "torch.nn.")) for b in node.bases
    )
