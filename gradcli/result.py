"""What every analysis returns."""

from dataclasses import dataclass, field

import pandas as pd

_OF_LAYERS = ("dead_units", "vanishing", "exploding")


def place_of(check: str, where: str) -> str:
    """A finding's `where` for reading, since a layer of an `nn.Sequential` is a bare number."""
    numbered = check in _OF_LAYERS and where[:1].isdigit()
    return f"layer{'s' * (', ' in where)} {where}" if numbered else where


@dataclass
class Result:
    """A table, and the sentences that go with it.

    Attributes:
        table: What the CSV holds. An undefined number is NaN.
        setup: One line with the mode, loss, sample count, device and dtype of the run.
        summary: A few sentences on what the table means.
        notes: What the user should know about the inputs and how they were computed.
        rank_by: The column whose largest values matter most when a long table must be cut.
            None keeps the first rows.
        analysis: The name of the command that gives this result.
        failed: Whether it fails a check that the user asked for. The command then exits with 3.
    """

    table: pd.DataFrame
    setup: str = ""
    summary: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rank_by: str | None = None
    analysis: str = ""
    failed: bool = False
