"""`report`."""

from pathlib import Path

import gradcli
from gradcli.cli.application import analysis


@analysis(folder=True)
def report(problem: "gradcli.Problem", out: Path) -> "gradcli.Result":
    """All of it, to read or send on.

    Writes a folder with one page that works offline, index.html: the findings, the plots and the
    samples that pull hardest. Each table is beside it as CSV. The findings are also printed.

    \b
    Example:
      gradcli report recipes/digits_cnn.yaml --out report
    """
    return gradcli.report(problem, out)
