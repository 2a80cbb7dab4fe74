"""Ranking samples by their means over checkpoints.

`mean_loss` is the mean of a sample's loss. `self_influence` is the mean of its squared gradient
norm: TracIn's self-influence, with the same step size at every checkpoint.
"""

import difflib

import pandas as pd

from gradcli.arguments import require_choice, require_count
from gradcli.errors import InputError, listing, suggestion
from gradcli.result import Result

MEANS = ("mean_loss", "self_influence")


def require_no_mean(sort: str | None) -> None:
    """Refuse to sort a single run by a mean over checkpoints."""
    if str(sort).partition(":")[0] in MEANS:
        raise InputError(f"sort: {sort} is a mean over checkpoints. Add --checkpoints GLOB.")


class Ranking:
    """`sort` and `top` over several checkpoints.

    A mean puts the same samples in the same order at each. Any other column orders each by itself.

    Attributes:
        within: What each checkpoint's own run is to sort by.
    """

    def __init__(self, sort: str | None, top: int | None) -> None:
        if top is not None:
            require_count("top", top)
            sort = sort or "self_influence"
        column, _, direction = (sort or "").partition(":")
        if column not in MEANS and difflib.get_close_matches(column, MEANS, cutoff=0.7):
            raise InputError(f"sort: there is no column {column!r}. {suggestion(column, MEANS)}")
        self._mean = column if column in MEANS else None
        if self._mean and direction:
            require_choice("sort", direction, ("asc", "desc"))
        self._top, self._ascending = top, direction == "asc"
        self.within = None if self._mean else sort

    def applied(self, result: Result) -> Result:
        """`result`, which has every row of each checkpoint, with the means added and ranked."""
        table = _with_means(result.table)
        if "name" not in table:
            result.summary += [_highest(table, column) for column in MEANS]
        if self._mean is not None:
            if self._mean not in table:
                raise InputError(f"sort: --by layer and param have no {self._mean}. Leave it out.")
            table = _ordered(table, self._mean, self._ascending)
            order = pd.Index(result.table["checkpoint"].unique())
            table = table.iloc[order.get_indexer(table["checkpoint"]).argsort(kind="stable")]
        if self._top is not None:
            table = table.groupby("checkpoint", sort=False).head(self._top)
        result.table = table.reset_index(drop=True)
        result.rank_by = None if self._mean or self.within else "self_influence"
        return result


def _with_means(table: pd.DataFrame) -> pd.DataFrame:
    keys = [table[key] for key in ("sample", "name") if key in table]
    figures = {"mean_loss": table.get("loss"), "self_influence": table["grad_norm"] ** 2}
    for column, values in figures.items():
        if values is not None:
            undefined = values.isna().groupby(keys).transform("any")
            table[column] = values.groupby(keys).transform("mean").mask(undefined)
    return table


def _ordered(table: pd.DataFrame, column: str, ascending: bool = False) -> pd.DataFrame:
    """A mean that is not a number matters most."""
    if ascending:
        return table.sort_values(column, kind="stable")
    return table.sort_values(column, ascending=False, kind="stable", na_position="first")


def _highest(table: pd.DataFrame, column: str) -> str:
    samples = _ordered(table.drop_duplicates("sample"), column)["sample"].head(5)
    what = "mean loss" if column == "mean_loss" else "self-influence (mean squared gradient norm)"
    return f"Over all checkpoints, the samples of highest {what}: {listing(samples.tolist())}."
