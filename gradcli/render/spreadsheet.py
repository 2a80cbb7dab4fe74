"""A table as an Excel workbook, in which numbers are numbers and text is text."""

import io
import math
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError

from gradcli.render.console import encodable
from gradcli.render.formats import rows_of

MOST_ROWS = 1_048_575  # below the header
LONGEST_TEXT = 32_767
_NUMBER_WIDTH, _WIDEST = 13, 60
_LARGEST_EXACT = 10**15  # a spreadsheet keeps 15 digits


def misfit(table: pd.DataFrame) -> str | None:
    """Why a sheet cannot hold `table`, or None if it can."""
    if len(table) > MOST_ROWS:
        return f"a sheet holds {MOST_ROWS:,} rows, and this table has {len(table):,}"
    for name, column in table.items():
        if (longest := _longest(column)) > LONGEST_TEXT:
            return f"a cell holds {LONGEST_TEXT:,} characters, and one in {name} has {longest:,}"
    return None


def write_sheet(table: pd.DataFrame, path: Path) -> None:
    """Write one sheet with a frozen header and filters."""
    archive = io.BytesIO()
    with TemporaryDirectory() as folder:
        book = Workbook(archive, {"constant_memory": True, "tmpdir": folder})
        sheet = book.add_worksheet("gradcli")
        bold = book.add_format({"bold": True, "bottom": 1})
        for place, (name, column) in enumerate(table.items()):
            content = _NUMBER_WIDTH if column.dtype.kind == "f" else _longest(column) + 2
            sheet.set_column(place, place, min(max(len(str(name)) + 4, content), _WIDEST))
            sheet.write_string(0, place, str(name), bold)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, len(table), len(table.columns) - 1)
        sheet.add_write_handler(str, partial(_write_text, book.add_format()))
        for number, row in enumerate(rows_of(table, _cell, _cell), 1):
            sheet.write_row(number, 0, row)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None
    path.write_bytes(archive.getbuffer())


def _cell(value: Any) -> Any:
    """A sheet has no infinity, and would round a long whole number, so these become text."""
    if value is None or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, int) and abs(value) < _LARGEST_EXACT:
        return value
    return encodable(str(value))


def _write_text(plain: Any, sheet: Any, row: int, place: int, text: str, *_: Any) -> int:
    if text.startswith("<r>") and text.endswith("</r>"):  # xlsxwriter would take it for XML
        return sheet.write_rich_string(row, place, text[:1], plain, text[1:])
    return sheet.write_string(row, place, text)


def _longest(column: pd.Series) -> int:
    if column.empty or column.dtype.kind == "f":
        return 0
    values = [column.min(), column.max()] if column.dtype.kind in "iu" else column.unique()
    return max(len(str(value)) for value in values)
