"""Whole columns at once, through Arrow.

Everything here answers None unless the file has nothing to interpret or report. The readers then
go cell by cell, which gives the same values or names the fault.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from gradcli.loading.sources.table import Cells, as_text

Parsed = tuple[pa.Table, np.ndarray]
"""A table, and the line of each row."""

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def parse_delimited(
    body: str,
    first_line: int,
    width: int,
    kinds: Mapping[int, str],
    delimiter: str,
    quotes: bool,
    decimal: str,
) -> Parsed | None:
    """Rows of one line each. `kinds` gives the Arrow type of each column that is wanted."""
    raw = body.encode(errors="surrogatepass")
    # Arrow lets text follow a closing quote, and a quote stay open.
    cell = rf'("([^"\n]|"")*"|[^"{delimiter}\n][^{delimiter}\n]*)?'
    if quotes and '"' in body and not _matches(raw, rf"({cell}[{delimiter}\n])*"):
        return None
    types = {str(column): kind for column, kind in kinds.items()}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(raw),
            pyarrow.csv.ReadOptions(column_names=list(map(str, range(width))), block_size=2**23),
            pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=quotes and '"'),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=[],
                decimal_point=decimal,
            ),
        )
    except pa.ArrowInvalid:
        return None
    return None if body.startswith("\ufeff") else _with_lines(table, raw, first_line)


def parse_json_lines(text: str, head: Sequence[Any]) -> Parsed | None:
    """Lines that all have the keys and types of the first few, which are parsed as `head`."""
    raw = text.encode(errors="surrogatepass")
    if not _matches(raw, r"((\{[^\n]*\} *)?\n)*"):
        return None
    try:
        schema = pa.schema(list(pa.array(head).type))
        options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error")
        table = pyarrow.json.read_json(pa.BufferReader(raw), parse_options=options)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    return _with_lines(table, raw, 1)


def whole_columns(
    columns: Any, lines: np.ndarray, numbers: Sequence[int], texts: Sequence[int]
) -> Cells | None:
    """`columns[i]` is an Arrow column."""
    cells = Cells(lines, {}, {})
    for column in numbers:
        if (values := _numbers(columns[column])) is None:
            return None
        cells.numbers[column] = values
    for column in texts:
        if (written := _texts(columns[column])) is None:
            return None
        cells.texts[column] = written
    return cells


def plain_cells(column: Any) -> Any:
    """A column as Python values, or as an array if it holds numbers only."""
    numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    return column.to_numpy() if numeric and not column.null_count else column.to_pylist()


def _matches(raw: bytes, pattern: str) -> bool:
    whole = pa.array([raw], pa.large_binary())
    return pc.match_substring_regex(whole, rf"\A{pattern}\z")[0].as_py()


def _with_lines(table: pa.Table, raw: bytes, first: int) -> Parsed | None:
    if raw.count(b"\n") == len(table):
        return table, np.arange(first, first + len(table))
    ends = np.flatnonzero(np.frombuffer(raw, np.uint8) == ord("\n"))
    lines = first + np.flatnonzero(np.diff(ends, prepend=-1) > 1)
    return (table, lines) if len(lines) == len(table) else None


def _numbers(column: Any) -> np.ndarray | None:
    shape = [len(column)]
    while isinstance(column.type, _LISTS) and len(column) and not column.null_count:
        sizes = pc.list_value_length(column).unique().to_pylist()
        if len(sizes) > 1:
            return None
        shape += sizes
        column = pc.list_flatten(column)
    kinds = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    if column.null_count or not any(is_kind(column.type) for is_kind in kinds) or len(shape) > 32:
        return None
    values = column.to_numpy().astype(np.float64, copy=False).reshape(shape)
    return values if np.isfinite(values).all() else None


def _texts(column: Any) -> list[str] | None:
    if column.null_count or pa.types.is_nested(column.type):
        return None
    try:
        coded = column.combine_chunks().dictionary_encode()
    except pa.ArrowException:
        return None
    distinct = np.array([as_text(cell) for cell in plain_cells(coded.dictionary)], dtype=object)
    return distinct[coded.indices.to_numpy()].tolist()
