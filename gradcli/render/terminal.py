"""A result as a table for people to read."""

import numpy as np
import pandas as pd
from rich import box
from rich.table import Table

from gradcli.render.cells import cells
from gradcli.render.console import PlainConsole
from gradcli.render.findings import print_findings
from gradcli.render.layout import Column, Layout, fit
from gradcli.render.measures import floats, measure_of
from gradcli.render.sections import Section, shortened
from gradcli.render.sketches import bars, histogram, is_logarithmic, sparkline
from gradcli.render.training import trend
from gradcli.result import Result

_SHORTEST_BAR, _LONGEST_BAR = 7, 20
_MOST_BESIDE_BARS = 8  # columns
_SKETCH_WIDTH = 40


def print_table(result: Result, console: PlainConsole, cut: bool = True) -> None:
    """Print the table, and below it what was left out. With `cut`, a long one loses rows."""
    table, measure = result.table, measure_of(result)
    if "severity" in table:
        print_findings(table, console)
        return
    checkpoints = table["checkpoint"].nunique() if "checkpoint" in table else 1
    console.line()
    if checkpoints > 1 and measure is not None:
        for section in trend(result, measure, cut):
            _print_section(section, console)
        return
    rows, remarks = shortened(table, result.rank_by) if cut else (table, [])
    _print_section(Section(rows, "weight" if "weight" in rows else measure, remarks), console)
    if len(rows) < len(table) and measure is not None:
        _print_all_rows(table, measure, console)


def _print_section(section: Section, console: PlainConsole) -> None:
    layout = _laid_out(section, console.width)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0, width=layout.width)
    for column in layout.columns:
        drawn = column.name.endswith(("trend", "bars"))
        table.add_column(
            column.header, justify="right" if column.numeric else "left", style="cyan" * drawn
        )
    for row in zip(*(column.cells for column in layout.columns)):
        table.add_row(*row)
    console.print(table, crop=False)
    for remark in [*section.remarks, *layout.remarks]:
        console.say(remark, style="dim")
    console.line()


def _laid_out(section: Section, width: int) -> Layout:
    """The rows with bars beside their measure, where there is room to spare for them."""
    rows, measure = section.rows, section.measure
    if measure is not None and len(rows) > 1 and not rows.columns[-1].endswith("trend"):
        values = floats(rows[measure])
        layout = fit(rows, width - _SHORTEST_BAR - 1, measure)
        roomy = layout.whole and len(layout.columns) <= _MOST_BESIDE_BARS
        if roomy and any(bars(values, 1)) and not (values < 0).any():
            drawn = bars(values, min(width - layout.width - 1, _LONGEST_BAR))
            place = [column.name for column in layout.columns].index(measure) + 1
            header = "(log)" if is_logarithmic(values) else ""
            layout.columns.insert(place, Column("bars", header, drawn, numeric=False))
            return layout
    return fit(rows, width, measure)


def _print_all_rows(table: pd.DataFrame, measure: str, console: PlainConsole) -> None:
    """Sketch a column of which only some rows were shown: by depth, or as a histogram."""
    values, width = floats(table[measure]), max(min(_SKETCH_WIDTH, console.width - 24), 4)
    if not np.isfinite(values).any():
        return
    if table.columns[0] == "name":
        title, left, right = f"{measure} in the model's order", "first", "last"
        sketch = sparkline(values, width)
    else:
        weights = floats(table["weight"]) if "weight" in table else None
        sketch, *ends = histogram(values, width, weights)
        title, (left, right) = f"Histogram of {measure}", (cells(pd.Series([e]))[0] for e in ends)
    scale = ", on a log scale" if is_logarithmic(values) else ""
    console.say(f"{title}, over all {len(table):,} rows{scale}:")
    console.print(f"  {left} ", end="")
    console.print(sketch, style="cyan", end="")
    console.print(f" {right}\n")
