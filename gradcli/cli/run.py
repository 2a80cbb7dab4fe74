"""One run of a command: recipe, problem, analysis, output."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import gradcli
from gradcli import ranks
from gradcli.cli.failures import exit_on_failure, users_traceback
from gradcli.cli.interrupts import stop_if_interrupted
from gradcli.cli.options import Shared
from gradcli.cli.outputs import check_outputs, files_of, write_table, writing
from gradcli.cli.resuming import journalled
from gradcli.cli.streams import claim_stdout, progress_bar
from gradcli.errors import InputError
from gradcli.loading.recipes import starting_at
from gradcli.loading.series import find_checkpoints
from gradcli.recipe import read_recipe
from gradcli.record import record_text
from gradcli.render import formats
from gradcli.render.console import PlainConsole


def run(
    command: Callable[..., "gradcli.Result"],
    arguments: dict[str, Any],
    shared: Shared,
    folder: bool = False,
) -> None:
    """Load the problem, call `command(problem, **arguments)` and deliver the result.

    With `folder`, the command is given `out` and writes there itself. All that can be refused
    without torch is refused before `gradcli.load` imports it.
    """
    stdout = PlainConsole(claim_stdout())
    with ranks.joined(users_traceback), exit_on_failure(), ExitStack() as stack:
        stack.enter_context(ranks.together())
        out = shared.out
        if shared.resume and not out:
            raise InputError("--resume: state is kept only for a run with --out. Add --out FILE.")
        if folder:
            if shared.plot:
                raise InputError("--plot: the plots are in the folder's page. Leave --plot out.")
            arguments, shared = arguments | {"out": out}, replace(shared, out=None)
        path, overrides = shared.recipe()
        checkpoints = find_checkpoints(shared.checkpoints) if shared.checkpoints else {}
        recipe = read_recipe(path, [*overrides, *starting_at(checkpoints)])
        inputs = [*files_of(recipe), *checkpoints.values()]
        check_outputs(shared, arguments.get("save"), [path, *inputs], checkpoints)
        stderr = PlainConsole(sys.stderr, quiet=shared.quiet or not ranks.leads())

        with progress_bar(stderr) as progress:
            problem = gradcli.load(recipe, progress=progress, **shared.settings())
            stop_if_interrupted()
            problem.disposable = True
            if out:
                name = command.__name__
                stack.enter_context(
                    journalled(problem, name, arguments, inputs, out, shared.resume)
                )
            result = command(problem, **arguments)
            stop_if_interrupted()
        if ranks.leads():
            if shared.out:
                record = record_text(problem, result.analysis, arguments)
                write_table(result.table, shared.out, record)
            _present(result, shared, arguments.get("top") is None, stdout, stderr)
    if result.failed:
        sys.exit(3)


def _present(
    result: "gradcli.Result", shared: Shared, cut: bool, stdout: PlainConsole, stderr: PlainConsole
) -> None:
    stderr.say(result.setup, style="dim")
    for note in result.notes:
        stderr.say(f"Note: {note}", style="yellow")
    with writing("stdout"), stdout.file:
        _deliver(result, shared, cut, stdout, stderr)
    if shared.plot:
        from gradcli.render.plotting import write_plot

        with writing(shared.plot):
            write_plot(result, shared.plot)
    for file in filter(None, (shared.out, shared.plot)):
        stderr.say(f"Wrote {file}.", style="dim")


def _deliver(
    result: "gradcli.Result", shared: Shared, cut: bool, stdout: PlainConsole, stderr: PlainConsole
) -> None:
    """Print the rows and the summary. `cut` lets a long table be shortened."""
    format = shared.format or ("table" if stdout.is_terminal and not shared.out else "csv")
    if format == "table":
        from gradcli.render.terminal import print_table  # imports pandas

        print_table(result, stdout, cut)
    elif not shared.out:
        formats.write_text(result.table, stdout.file, format)
        stdout.file.flush()
    for sentence in result.summary:
        (stdout if format == "table" else stderr).say(sentence)
