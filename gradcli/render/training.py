"""A result over several checkpoints as a trend, in place of every checkpoint's rows."""

import numpy as np
import pandas as pd

from gradcli.render.measures import floats, keys_of
from gradcli.render.sections import LONGEST_WHOLE, ROWS_WHEN_CUT, Section, shortened
from gradcli.render.sketches import sparkline
from gradcli.result import Result

_LONGEST_SPARKLINE = 16
_RANKED = 10
_OF_A_SAMPLE = ("sample", "id", "name", "target", "tokens", "mean_loss", "self_influence")


def trend(result: Result, measure: str, cut: bool) -> list[Section]:
    """A row per checkpoint, or a row per parameter, setting or sample with its course."""
    table, keys = result.table, keys_of(result.table)
    count = table["checkpoint"].nunique()
    if "self_influence" in table and _aligned(table[keys], count):
        ranking = _ranking(result, count, cut)
        return [_spread(table, measure), ranking] if cut else [ranking]
    if len(table) == count:
        return [_thinned(Section(table, measure))]
    if keys and not {"sample", "draw", "weight"} & set(table):
        return [_courses(table, keys, measure, cut, ranked=result.rank_by is not None)]
    return [_spread(table, measure) if cut else Section(table, measure)]


def _aligned(keys: pd.DataFrame, count: int) -> bool:
    """Whether each of `count` checkpoints has the same rows in the same order."""
    size, rest = divmod(len(keys), count)
    return not rest and bool((keys[size:].to_numpy() == keys[:-size].to_numpy()).all())


def _thinned(section: Section) -> Section:
    """Of very many checkpoints, some that are evenly spaced."""
    if (count := len(section.rows)) > LONGEST_WHOLE:
        places = np.linspace(0, count - 1, ROWS_WHEN_CUT).round().astype(int)
        section.rows = section.rows.iloc[places]
        section.remarks.append(f"{ROWS_WHEN_CUT} of {count:,} checkpoints, evenly spaced.")
    return section


def _spread(table: pd.DataFrame, measure: str) -> Section:
    groups = table.groupby("checkpoint", sort=False)
    # A density's rows carry unequal weights, so their median would mean nothing.
    figures = ("min", "max") if "weight" in table else ("max", "median")
    columns = {"mean_loss": groups["loss"].mean()} if "loss" in table else {}
    columns |= {f"{figure}_{measure}": groups[measure].agg(figure) for figure in figures}
    if (faults := ~np.isfinite(table[measure])).any():
        columns["not_finite"] = faults.groupby(table["checkpoint"]).sum()
    rows = pd.DataFrame(columns, index=table["checkpoint"].unique())
    return _thinned(Section(rows.reset_index(names="checkpoint"), f"{figures[-1]}_{measure}"))


def _ranking(result: Result, count: int, cut: bool) -> Section:
    table = result.table
    rows = table.head(len(table) // count)[[name for name in _OF_A_SAMPLE if name in table]]
    if result.rank_by is not None:
        rows = rows.sort_values(result.rank_by, ascending=False, kind="stable")
    rows, remarks = shortened(rows, result.rank_by, _RANKED) if cut else (rows, [])
    followed = "loss" if "loss" in table else "grad_norm"
    courses = floats(table[followed]).reshape(count, -1).T[rows.index]
    rows = rows.assign(**{f"{followed}_trend": _sparklines(courses)})
    return Section(rows, "self_influence", [*remarks, _span(table, "Means and trends")])


def _courses(
    table: pd.DataFrame, keys: list[str], measure: str, cut: bool, ranked: bool
) -> Section:
    steps, labels = pd.factorize(table["checkpoint"])
    places = table.groupby(keys, sort="snr_low" in keys, dropna=False).ngroup().to_numpy()
    courses = np.full((places.max() + 1, len(labels)), 0.0 if "snr_low" in keys else np.nan)
    courses[places, steps] = floats(table[measure])
    rows = table[keys].iloc[np.unique(places, return_index=True)[1]].reset_index(drop=True)
    last = f"last_{measure}"
    rows[f"first_{measure}"], rows[last] = courses[:, 0], courses[:, -1]
    rows, remarks = shortened(rows, last if ranked else None) if cut else (rows, [])
    rows = rows.assign(trend=_sparklines(courses[rows.index]))
    return Section(rows, last, [*remarks, _span(table, "Trends")])


def _sparklines(courses: np.ndarray) -> list[str]:
    return [sparkline(course, _LONGEST_SPARKLINE) for course in courses]


def _span(table: pd.DataFrame, subject: str) -> str:
    labels = table["checkpoint"].unique()
    return f"{subject} run over {len(labels):,} checkpoints, {labels[0]} to {labels[-1]}."
