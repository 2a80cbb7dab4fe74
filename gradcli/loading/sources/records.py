"""JSON Lines and Parquet as tables. Their cells may hold lists of numbers."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from gradcli.errors import InputError
from gradcli.loading.sources import columnar
from gradcli.loading.sources.request import Request
from gradcli.loading.sources.table import CHUNK_ROWS, Cells, Chunk, Table, lines_of

_AS_WRITTEN = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
# Only the type of a number matters to this one, and Python refuses the longest integers.
_AS_TYPES = json.JSONDecoder(parse_int=len)


class JsonLinesTable(Table):
    """One object per line. Numbers are kept as written, for an id or label such as `1.10`."""

    def __init__(self, request: Request) -> None:
        self.path = request.path
        self._text = request.lines()
        head = [record for _, record in islice(self._records(_AS_TYPES), CHUNK_ROWS)]
        if not head:
            raise InputError(f"{self.path}: the file is empty. Give one with an object per line.")
        self._parsed = columnar.parse_json_lines(self._text, head)
        records = head if self._parsed else self._written.values()
        keys = dict.fromkeys(key for record in records for key in record)
        super().__init__(self.path, list(keys))

    def chunks(self) -> Iterator[Chunk]:
        numbered = self._records(_AS_WRITTEN) if self._parsed else iter(self._written.items())
        while chunk := dict(islice(numbered, CHUNK_ROWS)):
            yield list(chunk), [[row.get(key) for row in chunk.values()] for key in self.columns]

    def read_whole(self, numbers: Sequence[int], texts: Sequence[int]) -> Cells | None:
        if self._parsed is None:
            return None
        table, lines = self._parsed
        columns = [table[key] for key in self.columns]
        if any(pa.types.is_floating(columns[column].type) for column in texts):
            return None
        return columnar.whole_columns(columns, lines, numbers, texts)

    @cached_property
    def _written(self) -> dict[int, dict[str, Any]]:
        return dict(self._records(_AS_WRITTEN))

    def _records(self, decoder: json.JSONDecoder) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(lines_of(self._text), 1):
            if line.strip():
                yield number, self._parse(decoder, line[:-1], number)

    def _parse(self, decoder: json.JSONDecoder, line: str, number: int) -> dict[str, Any]:
        try:
            record = decoder.decode(line)
        except json.JSONDecodeError as error:
            fault = f"not valid JSON at character {error.colno} ({error.msg})"
        except RecursionError:
            fault = "nested too deeply"
        else:
            if isinstance(record, dict):
                return record
            fault = "not a JSON object"
        raise InputError(
            f"{self.path}, line {number}: {fault}. JSON Lines has one whole {{...}} on each line, "
            "with no commas between lines and no [ ] around them."
        )


class ParquetTable(Table):
    unit = "row"

    def __init__(self, request: Request) -> None:
        from pyarrow.parquet import ParquetFile  # kept out of the time that other formats take

        try:
            self._table = ParquetFile(request.path).read()
            self._table.validate(full=True)
            super().__init__(request.path, self._table.column_names)
            self._index = (self._table.schema.pandas_metadata or {}).get("index_columns", [])
        except (OSError, ValueError, pa.ArrowException) as error:
            raise InputError(
                f"{request.path}: cannot read this as Parquet ({error}). Save it again."
            ) from None

    def is_index(self, column: int) -> bool:
        return self.columns[column] in self._index or super().is_index(column)

    def chunks(self) -> Iterator[Chunk]:
        first = 1
        for batch in self._table.to_batches(max_chunksize=8192):
            if len(batch):
                yield range(first, first + len(batch)), [*map(columnar.plain_cells, batch.columns)]
            first += len(batch)

    def read_whole(self, numbers: Sequence[int], texts: Sequence[int]) -> Cells | None:
        lines = np.arange(1, len(self._table) + 1)
        return columnar.whole_columns(self._table, lines, numbers, texts) if len(lines) else None
