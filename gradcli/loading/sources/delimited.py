"""CSV and its relatives, as programs and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from gradcli.errors import InputError
from gradcli.loading.sources import columnar
from gradcli.loading.sources.request import Request
from gradcli.loading.sources.table import (
    BOOLEANS,
    CHUNK_ROWS,
    Cells,
    Chunk,
    Table,
    lines_of,
    loosely,
)

Record = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

_DELIMITERS = ",;\t|"
_HEAD_ROWS = 50
_MARK_NAMES = {",": "comma", ".": "point"}
_MAYBE_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")
_WITH_MARK = re.compile(r"\s*[-+]?\d*[.,]\d*([eE][-+]?\d+)?\s*")
_TOTALS = ("total", "totals", "grandtotal")


class DelimitedTable(Table):
    """The delimiter and the header row are those that show the columns the recipe names."""

    def __init__(self, request: Request) -> None:
        data = request.data
        self.path = request.path
        self._text = text = request.lines()
        csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
        self._quotes = data.quotes
        self._spaced = True
        self._decimal = data.decimal
        self._marks: dict[str, tuple[str, str]] = {}
        self._proven: set[str] = set()
        named = [*(data.target or ()), *(data.features or ()), data.id, data.text_column]
        self._named = {loosely(name) for name in named if name}
        heads = {delimiter: self._head(delimiter) for delimiter in _DELIMITERS}
        if not all(heads.values()):
            raise InputError(f"{self.path}: the file is empty. Give one with a header and rows.")
        headers = {delimiter: self._header(head) for delimiter, head in heads.items()}
        self._delimiter = max(headers, key=lambda delimiter: self._merit(headers[delimiter][1]))
        self._header_line, names = headers[self._delimiter]
        # A space after the delimiter is layout only if the header has it too; else it is text.
        written = next(islice(lines_of(text), self._header_line - 1, None))
        self._spaced = f"{self._delimiter} " in written
        while not names[-1].strip():
            names.pop()
        super().__init__(self.path, [name.strip() for name in names])
        self._starts_with_text = loosely(data.text_column or "?") == loosely(names[0])
        if heads[self._delimiter][0][0] < self._header_line:
            request.notes.append(
                f"{self.path.name}: the header is line {self._header_line}; "
                "the lines above it are ignored."
            )

    def header_advice(self) -> str:
        return " The file needs a header row, with cells separated by , ; | or tabs."

    def read_whole(self, numbers: Sequence[int], texts: Sequence[int]) -> Cells | None:
        """The first rows, read cell by cell, settle the decimal mark and each column's type."""
        lines, head = next(self.chunks(), ((), ()))
        if not lines or set(numbers) & set(texts):
            return None
        kinds = dict.fromkeys(texts, "string")
        for column in numbers:
            self.numbers(head[column], lines, column)
            kinds[column] = "bool" if head[column][0].lower() in BOOLEANS else "float64"
        body = self._text[sum(map(len, islice(lines_of(self._text), lines[0] - 1))) :]
        decimal = self._decimal or max(self._proven, default=None)
        unsettled = not decimal and self._delimiter == ";" and "." in body
        if unsettled or (self._spaced and '"' in body):
            return None
        parsed = columnar.parse_delimited(
            body, lines[0], len(self.columns), kinds, self._delimiter, self._quotes, decimal or "."
        )
        if parsed is None:
            return None
        cells = columnar.whole_columns(dict(zip(kinds, parsed[0])), parsed[1], numbers, texts)
        # A row of empty cells is to be skipped. Where there are numbers, it has been refused.
        if cells is None or not (numbers or all(map(str.strip, cells.texts[texts[0]]))):
            return None
        if self._spaced:
            for written in cells.texts.values():
                written[:] = [cell.lstrip(" ") for cell in written]
        end = len(body)
        while body[end - 1] == "\n":
            end -= 1
        last = body[body.rfind("\n", 0, end) + 1 : end]
        self._refuse_totals(cells.lines[-1], last.replace('"', "").split(self._delimiter))
        return cells

    def chunks(self) -> Iterator[Chunk]:
        records = self._records(self._delimiter, self._header_line, strict=True)
        next(records)
        width, last = len(self.columns), None
        while chunk := list(islice(records, CHUNK_ROWS)):
            lines, rows = zip(*chunk)
            if set(map(len, rows)) != {width}:
                for record in chunk:
                    self._check_width(*record)
            last = chunk[-1]
            yield lines, list(zip(*rows))
        if last:
            self._refuse_totals(*last)

    def numerals(self, cells: Sequence[str], lines: Sequence[int], column: int) -> Sequence[Any]:
        joined = "".join(cells)
        if not joined.isascii():
            cells = [cell.replace("−", "-") for cell in cells]
        if self._decimal:
            thousands = "." if self._decimal == "," else ","
            if thousands in joined:
                cells = [_ungrouped(cell, thousands) for cell in cells]
        else:
            for mark in _MARK_NAMES:
                if mark in joined and mark not in self._proven:
                    self._observe(mark, cells, lines, column)
        return [cell.replace(",", ".") for cell in cells] if "," in joined else cells

    def check_numerals(self) -> None:
        """`1,234` is a thousand to some and one to others; so is `1.234` between semicolons."""
        remedy = 'Set data.decimal to "," or "."'
        if len(self._marks) > 1:
            (place, point), (other_place, comma) = self._marks["."], self._marks[","]
            raise InputError(
                f"{other_place}: {comma!r} has a comma, but {point!r} has a point "
                f"({place.removeprefix(f'{self.path}, ')}). {remedy} if the other mark groups "
                "thousands, or else use one mark."
            )
        for mark, (place, cell) in self._marks.items():
            if mark not in self._proven and (mark == "," or self._delimiter == ";"):
                raise InputError(
                    f"{place}: the {_MARK_NAMES[mark]} in {cell!r} may mark decimals or "
                    f"thousands. {remedy} to say which is the decimal mark."
                )

    def _observe(self, mark: str, cells: Sequence[str], lines: Sequence[int], column: int) -> None:
        for cell, line in zip(cells, lines):
            if mark not in cell:
                continue
            if _WITH_MARK.fullmatch(cell):
                if mark not in self._marks:
                    self._marks[mark] = self.place(line, column), cell
                if not _MAYBE_THOUSANDS.fullmatch(cell):
                    self._proven.add(mark)
                    return
            elif any(_grouping(thousands).fullmatch(cell) for thousands in _MARK_NAMES):
                raise InputError(
                    f"{self.place(line, column)}: {cell!r} has a thousands separator. "
                    'Set data.decimal to the decimal mark, "," or ".".'
                )

    def _records(self, delimiter: str, first: int, strict: bool) -> Iterator[Record]:
        """The rows from line `first` on, less the empty ones."""
        reader = csv.reader(
            islice(lines_of(self._text), first - 1, None),
            delimiter=delimiter,
            skipinitialspace=self._spaced,
            quoting=csv.QUOTE_MINIMAL if self._quotes else csv.QUOTE_NONE,
            strict=strict,
        )
        line = first
        try:
            for row in reader:
                if row and (row[0].strip() or "".join(row).strip()):
                    yield line, row
                line = first + reader.line_num
        except csv.Error as error:
            if strict:
                raise InputError(
                    f"{self.path}, line {line}: a quoted cell is not closed properly ({error}). "
                    'Quote the whole cell and write each quote inside it as "", or set '
                    "data.quotes to false if quotes are plain text in this file."
                ) from None

    def _head(self, delimiter: str) -> list[Record]:
        return list(islice(self._records(delimiter, 1, strict=False), _HEAD_ROWS))

    def _header(self, head: list[Record]) -> Record:
        """The first row that names the most columns; failing any, the first of the usual width."""
        best = max(head, key=lambda record: self._merit(record[1]))
        if self._merit(best[1])[0]:
            return best
        # A spreadsheet pads a title with empty cells, and pandas leaves its index without a name.
        forms = [(len(row), sum(map(bool, row[1:]))) for _, row in head]
        width, filled = Counter(forms).most_common(1)[0][0]
        return next(record for record, (n, k) in zip(head, forms) if n == width and k >= filled)

    def _merit(self, row: list[str]) -> tuple[int, int]:
        return len(self._named.intersection(map(loosely, row))), len(row)

    def _refuse_totals(self, line: int, row: list[str]) -> None:
        if not self._starts_with_text and loosely(row[0]).rstrip(":") in _TOTALS:
            raise InputError(f"{self.path}, line {line}: this is a row of totals. Remove it.")

    def _check_width(self, line: int, row: list[str]) -> None:
        width = len(self.columns)
        if len(row) < width or "".join(row[width:]).strip():
            raise InputError(
                f"{self.path}, line {line}: {len(row)} cells, where the header (line "
                f"{self._header_line}) has {width}. Complete or remove the row, and put quotes "
                f"around any cell that holds {self._delimiter!r}."
            )


def _grouping(thousands: str) -> re.Pattern[str]:
    return re.compile(
        rf"\s*[-+]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+((?![{thousands}])[.,]\d*)?\s*"
    )


def _ungrouped(cell: str, thousands: str) -> str:
    """The cell less its thousands separators, or what is no number if they are misplaced."""
    if thousands not in cell:
        return cell
    return cell.replace(thousands, "") if _grouping(thousands).fullmatch(cell) else "?"
