"""The tables that a terminal shows of a result, before they are fitted to its width."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from gradcli.render.measures import floats

LONGEST_WHOLE = 40
ROWS_WHEN_CUT = 20


@dataclass
class Section:
    """Rows to print, and the remarks below them.

    Attributes:
        measure: The column that is never left out, and gets bars where there is room.
    """

    rows: pd.DataFrame
    measure: str | None
    remarks: list[str] = field(default_factory=list)


def shortened(
    table: pd.DataFrame, rank_by: str | None, most: int = ROWS_WHEN_CUT
) -> tuple[pd.DataFrame, list[str]]:
    """The rows that matter of a long table, with a remark that says which they are."""
    if len(table) <= LONGEST_WHOLE:
        return table, []
    rows, which = _rows_that_matter(table, rank_by, most)
    count = f"{len(rows)} of {len(table):,} rows"
    return rows, [f"{count}: {which}. --out FILE has them all."]


def _rows_that_matter(
    table: pd.DataFrame, rank_by: str | None, most: int
) -> tuple[pd.DataFrame, str]:
    if rank_by is None:
        return table.head(most), "the first"
    values = floats(table[rank_by])
    faults = {f"{rank_by} is not finite": ~np.isfinite(values)}
    if "reached" in table:
        faults["reached is false"] = ~table["reached"].to_numpy()
    keys = np.where(np.any(list(faults.values()), axis=0), -np.inf, -values)
    chosen = np.argsort(keys, kind="stable")[:most]
    which = f"those with the largest {rank_by}"
    if found := [fault for fault, rows in faults.items() if rows.any()]:
        which = f"those where {' or '.join(found)}, then {which}"
    # The order of samples means little, but that of parameters follows the model.
    return table.iloc[chosen if "sample" in table else np.sort(chosen)], which
