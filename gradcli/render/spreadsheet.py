"""A table as an Excel workbook, in which numbers are numbers and text is text."""

import io
import math
from collections.abc import Callable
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
        write = _cell_writer(sheet, book.add_format())
        for number, row in enumerate(rows_of(table), 1):
            for place, value in enumerate(row):
                write(number, place, value)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None
    path.write_bytes(archive.getbuffer())


def _cell_writer(sheet: Any, plain: Any) -> Callable[[int, int, Any], None]:
    def write(row: int, place: int, value: Any) -> None:
        kind = type(value)
        if (kind is float and not math.isinf(value)) or (
            kind is int and abs(value) < _LARGEST_EXACT
        ):
            sheet.write_number(row, place, value)
        elif kind is bool:
            sheet.write_boolean(row, place, value)
        elif value is not None:
            text = encodable(str(value))
            if text.startswith("<r>") and text.endswith("</r>"):  # xlsxwriter takes it for XML
                sheet.write_rich_string(row, place, text[:1], plain, text[1:])
            else:
                sheet.write_string(row, place, text)

    return write


def _longest(column: pd.Series) -> int:
    if column.empty or column.dtype.kind == "f":
        return 0
    values = [column.min(), column.max()] if column.dtype.kind in "iu" else column.unique()
    return max(len(str(value)) for value in values)
