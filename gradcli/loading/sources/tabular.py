"""From the columns of a table to samples: which are features, targets, text and ids."""

import math
from collections.abc import Callable
from fnmatch import fnmatchcase

import numpy as np
import torch

from gradcli.errors import InputError, listing
from gradcli.loading.samples import Samples
from gradcli.loading.sources.delimited import DelimitedTable
from gradcli.loading.sources.labels import Labels, is_number, whole_number
from gradcli.loading.sources.records import JsonLinesTable, ParquetTable
from gradcli.loading.sources.request import Request
from gradcli.loading.sources.table import Cells, Table
from gradcli.loading.sources.tensors import RowSamples
from gradcli.loading.sources.text import Texts, labelled_texts, paired_texts, unlabelled_texts

FORMATS: dict[str, Callable[[Request], Table]] = {
    "csv": DelimitedTable,
    "jsonl": JsonLinesTable,
    "parquet": ParquetTable,
}


def read_table(request: Request) -> Samples:
    data = request.data
    table = FORMATS[data.source](request)
    targets = [table.find(name, "target") for name in data.target or ()]
    text = table.find(data.text_column, "text_column") if data.text_column else None
    named = _named_features(table, data.features or [], targets)
    identity = _id_column(table, request, [*targets, *named])
    features = [] if text is not None else named or _other_columns(table, [*targets, identity])
    numeric = len(targets) > 1 or request.loss.name in ("mse", "l1", "huber")
    written = [column for column in (identity, text) if column is not None]
    cells = (
        table.read([*features, *targets], written)
        if numeric
        else table.read(features, [*written, *targets])
    )
    ids = None if identity is None else cells.texts[identity]

    def texts(column: int) -> Texts:
        return Texts(cells.texts[column], lambda row: table.place(cells.lines[row], column))

    if text is not None and not targets:
        return unlabelled_texts(texts(text), ids, request)
    if text is not None and not numeric and request.model.hub_task == "seq2seq":
        return paired_texts(texts(text), texts(targets[0]), ids, request)
    if numeric:
        target, labels = _numeric_target(cells, targets, request), None
    else:
        target, labels = _single_target(table, cells, targets[0], request)
    table.check_numerals()
    if text is not None:
        return labelled_texts(texts(text), target, ids, labels, request)
    samples = RowSamples(_inputs(cells, features, request), target, ids, labels)
    samples.features = [
        table.columns[column] + (f"[{i}]" if cells.numbers[column].ndim > 1 else "")
        for column in features
        for i in range(cells.numbers[column][0].size)
    ]
    return samples


def _named_features(table: Table, names: list[str], targets: list[int]) -> list[int]:
    """A name that no column has may be a pattern, such as `pixel*`."""
    columns: list[int] = []
    for name in names:
        fitting = [
            i for i, c in enumerate(table.columns) if fnmatchcase(c, name) and i not in targets
        ]
        is_pattern = fitting and name not in table.columns
        columns += fitting if is_pattern else [table.find(name, "features")]
    return columns


def _id_column(table: Table, request: Request, taken: list[int]) -> int | None:
    """The one named; else a column `id`; else the index that pandas saves."""
    index = [i for i in range(len(table.columns)) if table.is_index(i) and i not in taken]
    if request.data.id:
        identity: int | None = table.find(request.data.id, "id")
    else:
        identity = next((i for i in (*table.matches("id"), *index) if i not in taken), None)
    for column in sorted({*index, *([] if identity is None or request.data.id else [identity])}):
        name = table.columns[column] or "no name"
        use = "the id, not a feature" if column == identity else "ignored"
        request.notes.append(f"{table.path.name}: column {column + 1} ({name}) is {use}.")
    return identity


def _other_columns(table: Table, taken: list[int | None]) -> list[int]:
    columns = [i for i in range(len(table.columns)) if i not in taken and not table.is_index(i)]
    if not columns:
        raise InputError(
            f"{table.path}: no column is left for features among {listing(table.columns)}. "
            "Name them in data.features, or text in data.text_column."
        )
    return columns


def _side_by_side(cells: Cells, columns: list[int]) -> torch.Tensor:
    arrays = [cells.numbers[column].reshape(len(cells.lines), -1) for column in columns]
    return torch.from_numpy(np.concatenate(arrays, axis=1)).contiguous()


def _inputs(cells: Cells, features: list[int], request: Request) -> torch.Tensor:
    data = request.data
    inputs = _side_by_side(cells, features)
    own_shape = cells.numbers[features[0]].shape[1:] if len(features) == 1 else ()
    shape = data.shape or own_shape or inputs.shape[1:]
    if math.prod(shape) != inputs.shape[1]:
        raise InputError(
            f"{request.path}: a row has {inputs.shape[1]} features, and data.shape {shape} needs "
            f"{math.prod(shape)}. Change the shape, or choose the columns with data.features."
        )
    if data.scale is not None:
        inputs *= data.scale
    return inputs.reshape(len(inputs), *shape)


def _numeric_target(cells: Cells, targets: list[int], request: Request) -> torch.Tensor:
    if request.data.classes:
        raise InputError(
            "data.classes: this needs one target column and a classification loss. Remove it."
        )
    if len(targets) == 1:
        return torch.from_numpy(cells.numbers[targets[0]].copy())
    return _side_by_side(cells, targets)


def _single_target(
    table: Table, cells: Cells, column: int, request: Request
) -> tuple[torch.Tensor, Labels | None]:
    """Class labels or numbers, for a loss that may take either.

    One `n/a` among numbers must not turn them all into classes, so the majority decides.
    """
    written, lines = cells.texts[column], cells.lines
    distinct = set(written)
    numbers = set(filter(is_number, distinct))
    if not request.data.classes and 2 * len(numbers) > len(distinct):
        fractions = {label for label in numbers if whole_number(label) is None}
        if fractions and request.loss.name in ("cross_entropy", "nll"):
            row = next(row for row, label in enumerate(written) if label in fractions)
            raise InputError(
                f"{table.place(lines[row], column)}: {written[row]!r} is not a class index. "
                "For regression set `loss: mse`; if these are classes, list data.classes."
            )
        integers = all(label.strip().lstrip("+-").isdigit() for label in distinct)
        if fractions or (request.loss.factory and not integers):
            return torch.from_numpy(table.numbers(written, lines.tolist(), column)), None
    labels = Labels(written, lambda row: table.place(lines[row], column), request)
    return labels.target, labels
