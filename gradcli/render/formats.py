"""A table for other programs to read: every row, at full precision."""

import json
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from gradcli.errors import InputError
from gradcli.render.console import printable

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = (".csv", ".tsv", ".json", ".xlsx", ".parquet")

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_CHUNK_ROWS = 10_000
_JSON = json.JSONEncoder(default=str)


def check_suffix(path: Path) -> None:
    """Refuse a file that `write_file` could not write."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"--out {path}: unknown file type. End the name in {', '.join(SUFFIXES)}.")


def write_file(table: "pd.DataFrame", path: Path) -> None:
    """Write `table` in the format that the suffix of `path` names."""
    format = path.suffix.lower().removeprefix(".")
    if format == "parquet":
        table.to_parquet(path, index=False)
    elif format == "xlsx":
        from gradcli.render.spreadsheet import write_sheet

        write_sheet(table, path)
    else:
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            write_text(table, file, format)


def write_text(table: "pd.DataFrame", file: IO[str], format: str) -> None:
    """Write `table` as `csv`, `tsv` or `json`."""
    if format == "json":
        lines = _json_lines(table)
    else:
        lines = _delimited_lines(table, "\t" if format == "tsv" else ",")
    if file.isatty():
        lines = map(printable, lines)
    while chunk := list(islice(lines, _CHUNK_ROWS)):
        file.write("\n".join(chunk) + "\n")


def rows_of(
    table: "pd.DataFrame", number: Callable[[Any], Any], other: Callable[[Any], Any]
) -> Iterator[tuple[Any, ...]]:
    """Each row, with `number` applied to a numeric column's finite values and `other` to the rest.

    What is undefined reaches `other` as None.
    """
    for start in range(0, len(table), _CHUNK_ROWS):
        chunk = table.iloc[start : start + _CHUNK_ROWS]
        yield from zip(*(_converted(column, number, other) for _, column in chunk.items()))


def _converted(
    column: "pd.Series", number: Callable[[Any], Any], other: Callable[[Any], Any]
) -> Iterator[Any]:
    if column.dtype.kind in "iuf" and not column.hasnans and column.abs().max() < math.inf:
        return map(number, column.tolist())
    if column.dtype == "string" or column.dtype == "str":  # names repeat, so each is done once
        codes, texts = column.factorize()
        return map([*map(other, texts.tolist()), other(None)].__getitem__, codes.tolist())
    return map(other, column.astype(object).where(column.notna(), None).tolist())


def _delimited_lines(table: "pd.DataFrame", delimiter: str) -> Iterator[str]:
    cell = partial(_delimited_cell, re.compile(f'["\r\n{delimiter}]'))
    yield delimiter.join(map(cell, table.columns))
    yield from map(delimiter.join, rows_of(table, repr, cell))


def _delimited_cell(special: re.Pattern[str], value: Any) -> str:
    if value is None or isinstance(value, int | float):
        return "" if value is None else str(value).lower()
    text = str(value)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"{}"'.format(text.replace('"', '""')) if special.search(text) else text


def _json_lines(table: "pd.DataFrame") -> Iterator[str]:
    fields = ", ".join(f"{json.dumps(name).replace('%', '%%')}: %s" for name in table.columns)
    inner, last, count = f"  {{{fields}}},", f"  {{{fields}}}", len(table)
    yield "["
    for number, row in enumerate(rows_of(table, repr, _json_value), 1):
        yield (inner if number < count else last) % row
    yield "]"


def _json_value(value: Any) -> str:
    if not isinstance(value, float):
        return "null" if value is None else _JSON.encode(value)
    # JSON has no infinite number. Python's float() and JavaScript's Number() read these strings.
    return f'"{json.dumps(value)}"' if math.isinf(value) else str(value)
