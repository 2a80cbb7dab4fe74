"""`init`."""

import gradcli
from gradcli.cli.application import app
from gradcli.cli.failures import exit_on_failure


@app.command()
def init(example: str = "digits_mlp") -> None:
    """How do I start?"""
    with exit_on_failure():
        print(*gradcli.init(example=example).files)
