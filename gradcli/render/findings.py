"""`doctor`'s findings as blocks of text, which wrap and are never cut short."""

import pandas as pd
from rich.padding import Padding
from rich.text import Text

from gradcli.render.cells import cells
from gradcli.render.console import PlainConsole
from gradcli.result import place_of

_STYLES = {"error": "bold red", "warning": "bold yellow", "hint": "bold cyan"}
_HEADING = ("severity", "check", "where", "advice")
_COUNTS = ("nonfinite", "unreached")


def print_findings(table: pd.DataFrame, console: PlainConsole) -> None:
    """For each finding: how severe it is, what and where, its figures, and what to try."""
    console.line()
    for row in range(len(table)):
        finding = {str(name): cells(column.iloc[[row]])[0] for name, column in table.items()}
        severity, check, where, advice = (finding.pop(name) for name in _HEADING)
        if check in _COUNTS:
            finding["value"] = f"{table['value'].iloc[row]:,.0f}"
        console.print(Text.assemble((severity, _STYLES[severity]), ": ", (check, "bold")))
        facts = {"where": place_of(check, where)} | finding
        for name, value in facts.items():
            if value:
                console.print(_indented(Text.assemble((f"{name}: ", "dim"), value)))
        console.print(_indented(Text(advice)))
        console.line()


def _indented(text: Text) -> Padding:
    return Padding(text, (0, 0, 0, 2), expand=False)
