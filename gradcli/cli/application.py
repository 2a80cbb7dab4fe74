"""The application. A command declares its own options; `analysis` adds those that all share."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import gradcli
from gradcli.cli.options import ARGUMENTS_HELP, Shared

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    rich_markup_mode=None,
)


Command = Callable[..., "gradcli.Result"]
_FOLDER = Annotated[Path, Option(metavar="FOLDER", help="The folder to write.")]
_NO_PLOT = Annotated[Path | None, Option(hidden=True)]


def analysis(command: Command | None = None, *, folder: bool = False) -> Any:
    """Register `command(problem, ...)` as `gradcli COMMAND [RECIPE] [KEY=VALUE ...] [OPTIONS]`.

    With `folder`, `--out` names a folder, which the command takes as `out` and writes itself.
    """
    if command is None:
        return partial(analysis, folder=folder)
    _, *own = inspect.signature(command).parameters.values()
    shared = dict(inspect.signature(Shared).parameters)
    if folder:
        own = [parameter for parameter in own if parameter.name != "out"]
        shared["out"] = shared["out"].replace(annotation=_FOLDER, default=Path("report"))
        shared["plot"] = shared["plot"].replace(annotation=_NO_PLOT)
    parameters = [*own, *shared.values()]

    def invoke(**values: Any) -> None:
        from gradcli.cli.run import run  # kept out of the time that --help takes

        arguments = {parameter.name: values.pop(parameter.name) for parameter in own}
        run(command, arguments, Shared(**values), folder)

    # Typer reads a command's options from these two attributes.
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    name = command.__name__.replace("_", "-")
    app.command(name, help=f"{inspect.getdoc(command)}\n\n{ARGUMENTS_HELP}")(invoke)
    return command


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gradcli {version('gradcli')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Gradient diagnostics for unmodified PyTorch models.

    A YAML recipe names the model, the data and the loss; the command asks the question.

    \b
    Example:
      gradcli variance recipes/digits_mlp.yaml --by layer
    """


def save_option(what: str) -> Any:
    return Option(metavar="FILE", help=f"Write {what} to a .safetensors or .npy file.")
