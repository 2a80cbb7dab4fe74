"""The panels of `doctor`."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gradcli.render.figures.canvas import BLUE, ORANGE, RED, Panel
from gradcli.render.figures.marks import name_ticks

_SEVERITIES = {"error": RED, "warning": ORANGE, "hint": BLUE}
_NAMED_ROWS = 24


def findings(table: pd.DataFrame) -> list[Panel]:
    """The findings counted by check, and for a sweep also by checkpoint."""
    reading = "Mend errors first, then warnings; hints also occur in healthy models."
    panels = [_counted("Findings", reading, pd.crosstab(table["check"], table["severity"]))]
    if "checkpoint" in table:
        counts = pd.crosstab(table["checkpoint"], table["severity"]).sort_index(
            key=lambda labels: labels.str.replace(r"\d+", lambda n: n[0].zfill(20), regex=True)
        )
        reading = "Training runs down the page; a checkpoint that is not listed has no findings."
        panels.insert(0, _counted("Findings over training", reading, counts))
    return panels


def _counted(title: str, reading: str, counts: pd.DataFrame) -> Panel:
    height = 1.4 + 0.2 * min(len(counts), _NAMED_ROWS)
    return Panel(title, reading, partial(_bars, counts=counts), height)


def _bars(axes: Axes, counts: pd.DataFrame) -> None:
    rows, start = np.arange(len(counts)), np.zeros(len(counts))
    for severity, colour in _SEVERITIES.items():
        if severity in counts:
            axes.barh(rows, counts[severity], 0.6, start, color=colour, label=severity)
            start = start + counts[severity].to_numpy()
    name_ticks(axes.yaxis, counts.index, _NAMED_ROWS)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="findings", ylim=(len(counts), -1))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
