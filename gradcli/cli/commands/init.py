"""`init`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import gradcli
from gradcli.cli.application import app
from gradcli.cli.failures import exit_on_failure
from gradcli.errors import listing
from gradcli.render.console import PlainConsole
from gradcli.starting.examples import example_names


def _option(metavar: str, help: str, **more: Any) -> Any:
    return Option(metavar=metavar, help=help, **more)


@app.command()
def init(
    model: Annotated[
        str | None,
        _option("SOURCE", "FILE.py:NAME, a Hugging Face id or folder, or a timm name."),
    ] = None,
    data: Annotated[
        str | None,
        _option("SOURCE", "A table, tensor or text file, a folder of images, or FILE.py:NAME."),
    ] = None,
    checkpoint: Annotated[str | None, _option("FILE", "The model's trained weights.")] = None,
    target: Annotated[str | None, _option("COLUMN", "The targets, if not to be guessed.")] = None,
    loss: Annotated[
        str | None, _option("NAME", "A named loss or FILE.py:NAME, if not to be guessed.")
    ] = None,
    encoding: Annotated[str | None, _option("NAME", "That of the data, if not UTF-8.")] = None,
    example: Annotated[
        str | None,
        _option(
            "NAME",
            f"Copy a bundled recipe with its files: {', '.join(example_names())}.",
            autocompletion=example_names,
        ),
    ] = None,
    out: Annotated[Path, _option("FILE", "The recipe to write.")] = Path("recipe.yaml"),
    trust_pickle: Annotated[
        bool, Option("--trust-pickle", help="Let checkpoints and tensor files run code.")
    ] = False,
) -> None:
    """How do I start?

    Write a commented recipe for your model and data, or copy an example. No file is overwritten.

    \b
    Example:
      gradcli init --model model.py:Net --data train.csv --checkpoint best.pt
      gradcli init --example digits_mlp
    """
    with exit_on_failure(), redirect_stdout(sys.stderr):
        started = gradcli.init(
            example=example,
            model=model,
            data=data,
            checkpoint=checkpoint,
            target=target,
            loss=loss,
            encoding=encoding,
            out=out,
            trust_pickle=trust_pickle,
        )
    console = PlainConsole(sys.stdout)
    console.say(f"Wrote {listing(started.files)}.")
    if started.guesses:
        console.say("\n  ".join(["Check these guesses:", *started.guesses]))
    for note in started.notes:
        console.say(note, style="yellow")
    console.say("\n  ".join(["Next:", *started.commands]))
