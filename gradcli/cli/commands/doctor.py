"""`doctor`."""

from typing import Annotated, Literal

from typer import Option

import gradcli
from gradcli.cli.application import analysis


@analysis
def doctor(
    problem: "gradcli.Problem",
    fail_on: Annotated[
        Literal["warning", "error"] | None,
        Option(help="Exit with 3 on a finding this severe. Hints never fail."),
    ] = None,
) -> "gradcli.Result":
    """What is wrong, and what should I try?

    Looks for NaNs, a softmax applied twice, layers that get no gradient, dead units, unscaled
    inputs, vanishing and exploding gradients, and suspect labels.

    \b
    Example:
      gradcli doctor recipes/digits_mlp.yaml --fail-on warning
    """
    return gradcli.doctor(problem, fail_on=fail_on)
