"""`init`: writing a recipe and its files, without touching any that exist."""

import os
import re
import shlex
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from gradcli.errors import InputError, listing
from gradcli.files import check_writable, replacing
from gradcli.recipe.decoding import user_path
from gradcli.starting import examples, finding

_RECIPE = Path("recipe.yaml")
_FIRST_EXAMPLE = "digits_mlp"


@dataclass(frozen=True)
class Started:
    """What `init` did.

    Attributes:
        files: The files that it wrote, the recipe first.
        commands: What to run next.
        guesses: Each key that it had to guess, with the value and the reason.
        notes: What else to know, such as why the recipe does not run yet.
    """

    files: list[Path]
    commands: list[str]
    guesses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def init(
    *,
    example: str | None = None,
    model: str | Path | None = None,
    data: str | Path | None = None,
    checkpoint: str | Path | None = None,
    target: str | None = None,
    loss: str | None = None,
    encoding: str | None = None,
    out: str | Path = _RECIPE,
    trust_pickle: bool = False,
) -> Started:
    """Write a commented recipe. If it would have to replace a file, it writes nothing.

    This runs the Python code that `model` and `data` name.

    Args:
        example: A bundled recipe to copy, with its files.
        model: `FILE.py:NAME`, `PACKAGE.MODULE:NAME`, a Hugging Face id or folder, or a timm name.
        data: A table, a tensor file, a text file, a folder of images, or `FILE.py:NAME`.
        checkpoint: The model's weights.
        target: The column or tensor that holds the targets; guessed if None.
        loss: A named loss or `FILE.py:NAME`; guessed if None.
        encoding: That of a table or text file, if not UTF-8.
        out: The recipe file to write.
        trust_pickle: Let the checkpoint and a tensor file run code as they load.
    """
    out = user_path(out)
    given = {"model": model, "data": data, "checkpoint": checkpoint}
    given |= {"target": target, "loss": loss, "encoding": encoding}
    own = {name: str(value) for name, value in given.items() if value is not None}
    if example is not None and own:
        raise InputError(f"--example is a whole recipe. Leave out --{', --'.join(own)}.")
    _refuse_taken([out])
    check_writable(out)
    if example is not None:
        return _copy(example, out, [])
    if "model" in own and "data" in own:
        return _from_own(own, out, trust_pickle)
    command = finding.likely_command(own.get("model"), own.get("data"))
    if own or command:
        raise InputError(
            "A recipe needs --model and --data, as in:\n"
            f"  {command or 'gradcli init --model FILE.py:NAME --data FILE'}\n"
            f"Or copy an example with --example: {listing(examples.example_names(), 20)}."
        )
    note = (
        f"There is no model or data here, so this is the example {_FIRST_EXAMPLE}. For your own, "
        "run: gradcli init --model model.py:Net --data train.csv"
    )
    return _copy(_FIRST_EXAMPLE, out, [note])


def _copy(name: str, out: Path, notes: list[str]) -> Started:
    text, files = examples.example(name)
    contents = {out.parent / file: content for file, content in files.items()}
    # An earlier example may have left the very same file.
    new = {
        path: content
        for path, content in contents.items()
        if not (path.is_file() and path.read_bytes() == content)
    }
    _write({out: text.encode()} | new)
    commands = [_on(out, words) for words in re.findall(r"Try: gradcli (.*)", text)]
    return Started([out, *new], commands, notes=notes)


def _from_own(own: dict[str, str], out: Path, trust_pickle: bool) -> Started:
    from gradcli.starting.drafting import draft_recipe  # an example is copied without torch

    optional = (own.get("checkpoint"), own.get("target"), own.get("loss"), own.get("encoding"))
    draft = draft_recipe(out.parent, own["model"], own["data"], *optional, trust_pickle)
    _write({out: draft.text().encode()})
    notes = list(draft.warnings)
    if "model.factory" in draft.values:
        notes += _trial(out, trust_pickle)
    flag = " --trust-pickle" if trust_pickle else ""
    commands = [_on(out, f"{name}{flag}") for name in ("check", "doctor")]
    return Started([out], commands, draft.guesses(), notes)


def _trial(recipe: Path, trust_pickle: bool) -> list[str]:
    from gradcli.analyses.grads import grads
    from gradcli.loading.recipes import load

    try:
        problem = load(recipe, trust_pickle=trust_pickle, limit=4, device="cpu")
        grads(problem)
    except Exception as error:  # the recipe is still the user's best start
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return [f"The recipe does not run yet, so edit it first. {cause}"]
    return ["The recipe ran on a few samples.", *problem.weight_notes]


def _on(recipe: Path, words: str) -> str:
    command, *options = words.split()
    return shlex.join(["gradcli", command, *([] if recipe == _RECIPE else [str(recipe)]), *options])


def _refuse_taken(paths: list[Path]) -> None:
    blocking = [path.parent for path in paths if not path.parent.is_dir()]
    if taken := [path for path in dict.fromkeys([*paths, *blocking]) if os.path.lexists(path)]:
        raise InputError(
            f"{listing(taken)}: already there, so nothing was written. Move what is in the way, "
            "or name a recipe in another place with --out."
        )


def _write(contents: dict[Path, bytes]) -> None:
    _refuse_taken(list(contents))
    with ExitStack() as stack:
        for path, content in contents.items():
            path.parent.mkdir(exist_ok=True)
            stack.enter_context(replacing(path)).write_bytes(content)
