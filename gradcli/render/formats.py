"""A table for other programs to read: every row, at full precision."""

import csv
import json
import math
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

from gradcli.errors import InputError
from gradcli.render.console import printable

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = (".csv", ".tsv", ".json", ".xlsx", ".parquet")

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_CHUNK_ROWS = 10_000


def check_suffix(path: Path) -> None:
    """Refuse a file that `write_file` could not write."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"--out {path}: unknown file type. End the name in {', '.join(SUFFIXES)}.")
    if suffix == ".parquet" and find_spec("pyarrow") is None:
        raise InputError(f"--out {path}: Parquet needs pyarrow. Run: pip install pyarrow")


def write_file(table: "pd.DataFrame", path: Path) -> None:
    """Write `table` in the format that the suffix of `path` names."""
    format = path.suffix.lower().removeprefix(".")
    if format == "parquet":
        table.to_parquet(path, index=False)
        return
    if format == "xlsx":
        from gradcli.render.spreadsheet import write_sheet

        write_sheet(table, path)
        return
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
    file.writelines(f"{line}\n" for line in lines)


def rows_of(table: "pd.DataFrame") -> Iterator[list[Any]]:
    """Each row as Python values, with None for what is undefined."""
    for start in range(0, len(table), _CHUNK_ROWS):
        chunk = table.iloc[start : start + _CHUNK_ROWS]
        yield from chunk.astype(object).where(chunk.notna(), None).to_numpy().tolist()


def _delimited_lines(table: "pd.DataFrame", delimiter: str) -> Iterator[str]:
    # `writerow` returns what `write` does. Its default line ending is kept, and cut off here,
    # because before Python 3.13 it quotes a carriage return only if that ending holds one.
    writer = csv.writer(SimpleNamespace(write=lambda line: line[:-2]), delimiter=delimiter)
    yield writer.writerow(table.columns)
    for row in rows_of(table):
        yield writer.writerow(map(_spreadsheet_cell, row))


def _spreadsheet_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _json_lines(table: "pd.DataFrame") -> Iterator[str]:
    yield "["
    for count, row in enumerate(rows_of(table), 1):
        record = json.dumps(dict(zip(table.columns, map(_json_value, row))), default=str)
        yield f"  {record}," if count < len(table) else f"  {record}"
    yield "]"


def _json_value(value: Any) -> Any:
    # JSON has no infinite number. Python's float() and JavaScript's Number() read these strings.
    return json.dumps(value) if isinstance(value, float) and math.isinf(value) else value
