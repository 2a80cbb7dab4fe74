"""How a column changes from checkpoint to checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from gradcli.render.figures.canvas import Panel
from gradcli.render.figures.marks import curves, left_out, lines_by, name_ticks
from gradcli.render.figures.scales import numbers

_SHARES = {"largest": 1.0, "90th percentile": 0.9, "median": 0.5, "10th percentile": 0.1}


@dataclass(frozen=True)
class Trend:
    """A panel for a sweep.

    Attributes:
        subject: What is plotted, as the start of the title.
        columns: The columns to follow. Several get a line each.
        by: The columns that tell one line from another; a point is the median of its rows.
            Without them, a table with several rows per checkpoint gets lines for its percentiles.
        derived: Makes the table to draw from the sweep's own.
    """

    subject: str
    reading: str
    columns: Sequence[str]
    by: Sequence[str] = ()
    derived: Callable[[pd.DataFrame], pd.DataFrame] | None = None

    def panel(self, table: pd.DataFrame) -> Panel:
        table = self.derived(table) if self.derived else table
        title = f"{self.subject} over training"
        return Panel(title, self.reading, partial(self._draw, table), over_training=True)

    def _draw(self, table: pd.DataFrame, axes: Axes) -> None:
        steps, checkpoints = pd.factorize(table["checkpoint"])
        keys, first = [key for key in self.by if key in table], self.columns[0]
        rows = table[keys].assign(step=steps, **{c: numbers(table[c]) for c in self.columns})
        points = rows.groupby([*keys, "step"], sort=False, dropna=False)[list(self.columns)]
        if keys:
            lines = lines_by(points.median().reset_index(), keys, "step", first)
        elif len(table) > len(checkpoints):
            shares = {name: points.quantile(share)[first] for name, share in _SHARES.items()}
            lines = {name: (values.index, values) for name, values in shares.items()}
        else:
            names = [c.replace("_", " ") for c in self.columns] if self.columns[1:] else [""]
            lines = {name: (steps, rows[c]) for name, c in zip(names, self.columns)}
        curves(axes, lines, ("checkpoint", self.subject.lower()), across_kind="linear")
        name_ticks(axes.xaxis, checkpoints, 12, slanted=True)
        left_out(axes, int(np.isnan(rows[first]).sum()))
