"""The figures of `--plot` and of the report: `Result` → panels → PNG or SVG."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from gradcli.render.figures import curvature, gradients, methods, noise
from gradcli.render.figures.canvas import Panel, drawn, label
from gradcli.render.figures.findings import findings
from gradcli.render.figures.trends import Trend
from gradcli.result import Result

__all__ = ["Panel", "drawn", "last_checkpoint", "panels_of"]

_VIEWS: dict[str, Callable[[pd.DataFrame], list[Panel | Trend]]] = {
    "buckets": methods.buckets,
    "check": gradients.check,
    "grads": gradients.grads,
    "hessian-diag": curvature.hessian_diag,
    "implicit": methods.implicit,
    "jacobian": curvature.jacobian,
    "quantize": methods.quantize,
    "sample-grads": gradients.sample_grads,
    "spectrum": curvature.spectrum,
    "tract": methods.tract,
    "variance": noise.variance,
}


def panels_of(result: Result) -> list[Panel]:
    """What there is to draw. A sweep gives its trends, and then its last checkpoint's panels."""
    table, diagnosed = result.table, result.analysis in ("doctor", "report")
    if table.empty:
        what = "No findings" if diagnosed else "No rows to draw"
        return [Panel(what, "", lambda axes: axes.set_axis_off(), height=0.8)]
    if diagnosed:
        return findings(table)
    if "name" in table:  # the layers of an nn.Sequential would read as a numeric axis
        names = {
            name: f"layer {name}" if name.isdigit() else name for name in table["name"].unique()
        }
        table = table.assign(name=table["name"].map(names))
    last = last_checkpoint(table)
    with np.errstate(all="ignore"):
        view = _VIEWS[result.analysis](last)
    panels = [part for part in view if isinstance(part, Panel)]
    if len(last) == len(table):
        return panels
    at = label(last["checkpoint"].iloc[0], 28)
    return [
        *(part.panel(table) for part in view if isinstance(part, Trend)),
        *(p if p.over_training else replace(p, title=f"{p.title}, at {at}") for p in panels),
    ]


def last_checkpoint(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of a sweep's last checkpoint, or all the rows of any other table."""
    if "checkpoint" not in table or table.empty:
        return table
    return table[table["checkpoint"] == table["checkpoint"].unique()[-1]]
