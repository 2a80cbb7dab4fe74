"""The `gradcli` command. Importing it loads neither torch nor pandas."""

import gradcli.cli.commands  # noqa: F401
from gradcli.cli.application import app
from gradcli.cli.interrupts import listen


def main() -> None:
    """Run the command line and exit."""
    listen()
    app(prog_name="gradcli")
