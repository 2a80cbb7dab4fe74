"""What the formats with named columns share: finding a column, and reading its cells."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradcli.errors import InputError, listing, suggestion
from gradcli.recipe.decoding import excerpt

Chunk = tuple[Sequence[int], Sequence[Sequence[Any]]]
"""Some consecutive rows: their line numbers, and their cells column by column."""

CHUNK_ROWS = 256
BOOLEANS = {"true": 1.0, "false": 0.0}


def loosely(name: str) -> str:
    """A column name less its case, spacing and Unicode form: `Class label ` is `class_label`."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def lines_of(text: str) -> Iterator[str]:
    """Each line with its line feed, without a second copy of the whole text."""
    return (line[0] for line in re.finditer(r".*\n", text))


@dataclass(frozen=True)
class Cells:
    """Whole columns by their index, with each row's line number."""

    lines: np.ndarray
    numbers: dict[int, np.ndarray]
    texts: dict[int, list[str]]


class Table(ABC):
    """A file of rows. `unit` is what the file's line numbers count."""

    unit = "line"

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self.columns = list(columns)

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]: ...

    @abstractmethod
    def read_whole(self, numbers: Sequence[int], texts: Sequence[int]) -> Cells | None:
        """What `read` gives, but faster; or None if the cells must be looked at one by one."""

    def is_index(self, column: int) -> bool:
        """Whether the column is one that pandas or a spreadsheet adds, and so not a feature."""
        return bool(re.fullmatch(r"|Unnamed: [\d.]+|__index_level_\d+__", self.columns[column]))

    def matches(self, name: str) -> list[int]:
        exact = [i for i, column in enumerate(self.columns) if column == name]
        return exact or [i for i, c in enumerate(self.columns) if loosely(c) == loosely(name)]

    def find(self, name: str, key: str) -> int:
        """The one column that the recipe's `data.KEY` calls `name`."""
        found = self.matches(name)
        if not found:
            raise InputError(
                f"{self.path}: no column is named {name!r} (data.{key}). "
                f"{suggestion(name, self.columns)}{self.header_advice()}"
            )
        if len(found) > 1:
            raise InputError(
                f"{self.path}: columns {listing([i + 1 for i in found])} are all named {name!r} "
                f"(data.{key}). Rename all but one."
            )
        return found[0]

    def header_advice(self) -> str:
        return ""

    def place(self, line: int, column: int) -> str:
        return f"{self.path}, {self.unit} {line}, column {self.columns[column]!r}"

    def read(self, numbers: Sequence[int], texts: Sequence[int]) -> Cells:
        """Read some columns as float64, of shape (rows, ...), and some as the text they hold."""
        return self.read_whole(numbers, texts) or self._read_chunks(numbers, texts)

    def _read_chunks(self, numbers: Sequence[int], texts: Sequence[int]) -> Cells:
        lines: list[int] = []
        parts: dict[int, list[np.ndarray]] = {column: [] for column in numbers}
        written: dict[int, list[str]] = {column: [] for column in texts}
        for chunk_lines, cells in self.chunks():
            lines += chunk_lines
            for column, arrays in parts.items():
                shape = arrays[0].shape[1:] if arrays else None
                arrays.append(self.numbers(cells[column], chunk_lines, column, shape))
            for column, values in written.items():
                values += self._texts(cells[column], chunk_lines, column)
        if not lines:
            raise InputError(f"{self.path}: there are no rows of data. Give a file that has some.")
        joined = {column: np.concatenate(parts.pop(column)) for column in list(parts)}
        return Cells(np.array(lines), joined, written)

    def numbers(
        self,
        cells: Sequence[Any],
        lines: Sequence[int],
        column: int,
        shape: tuple[int, ...] | None = None,
    ) -> np.ndarray:
        """Finite numbers, or lists of them that all have one `shape` (by default the first's)."""
        numerals = self.numerals(cells, lines, column)
        values = _finite(numerals)
        if values is not None and shape in (None, values.shape[1:]):
            return values
        rows = []
        for numeral, cell, line in zip(numerals, cells, lines):
            word = numeral.strip().lower() if isinstance(numeral, str) else None
            row = _finite(BOOLEANS.get(word or "", numeral))
            if row is None:
                fault = "empty" if cell is None or word == "" else f"{_short(cell)} is not a number"
                raise InputError(
                    f"{self.place(line, column)}: {fault}. Write a finite number there or remove "
                    "the row; to leave a feature out, list the others in data.features."
                )
            shape = row.shape if shape is None else shape
            if row.shape != shape:
                raise InputError(
                    f"{self.place(line, column)}: shape {list(row.shape)}, where earlier rows have "
                    f"{list(shape)}. Make them equal, or read the file with data.factory."
                )
            rows.append(row)
        return np.stack(rows)

    def numerals(self, cells: Sequence[Any], lines: Sequence[int], column: int) -> Sequence[Any]:
        """The cells, with numbers spelled as Python spells them."""
        return cells

    def check_numerals(self) -> None:
        """Once all numbers are read, refuse a file in which they can be read in two ways."""
        return None

    def _texts(self, cells: Sequence[Any], lines: Sequence[int], column: int) -> Sequence[str]:
        if all(type(cell) is str for cell in cells):
            return cells
        for cell, line in zip(cells, lines):
            if isinstance(cell, list | dict):
                raise InputError(
                    f"{self.place(line, column)}: expected one value, got {_short(cell)}. "
                    "Read nested data with data.factory."
                )
        return [as_text(cell) for cell in cells]


def _finite(cells: Any) -> np.ndarray | None:
    try:
        values = np.array(cells, dtype=np.float64)
    except (TypeError, ValueError):
        return None
    return values if np.isfinite(values).all() else None


def as_text(cell: Any) -> str:
    if cell is None or cell != cell:
        return ""
    return str(cell).lower() if isinstance(cell, bool | np.bool_) else str(cell)


def _short(cell: Any) -> str:
    return excerpt(repr(cell.item() if isinstance(cell, np.generic) else cell), 40)
