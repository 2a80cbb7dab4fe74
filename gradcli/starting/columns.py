"""Guessing which columns of a table are the target, the id, the text and the features."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from gradcli.errors import InputError, listing
from gradcli.loading.items import leaves
from gradcli.loading.models import LoadedModel
from gradcli.loading.sources.labels import is_number
from gradcli.loading.sources.request import Request
from gradcli.loading.sources.table import BOOLEANS, Table, as_text, loosely
from gradcli.loading.sources.tabular import FORMATS
from gradcli.recipe.schema import DataSection, LossSection
from gradcli.starting.draft import Draft
from gradcli.starting.facts import Facts, Form, Target

TARGET_NAMES = ("label", "labels", "target", "targets", "class", "y", "outcome")
_TEXT_NAMES = ("text", "sentence", "content", "review", "document", "article", "source", "input")
_ID_NAME = re.compile(
    r"(?i:(.*[\s_.-])?(id|idx|index|uuid|key|name|file|filename|path))|.*[a-z]I[dD]"
)
_HEAD_CHUNKS = 8


def describe_table(
    draft: Draft, source: str, path: Path, target: str | None, task: str | None, hub: bool
) -> Facts:
    """`task` is `causal_lm` where a language model is wanted, or a Hugging Face model's own."""
    table, head = _opened(draft, source, path, target)
    goal = table.find(target, "target") if target else None
    identity = next((c for c in head if c != goal and _is_id(table.columns[c], head[c])), None)
    free = [column for column in head if column not in (goal, identity)]
    if goal is None and task != "causal_lm":
        goal = _named(table, free, TARGET_NAMES)
    free = [column for column in free if column != goal]
    text = _text_column(table, head, free, wanted=hub or task == "causal_lm")
    if text is not None:
        draft.guess("data.text_column", table.columns[text], "the column of text")
        free.remove(text)
    reason = "by its name"
    if goal is None and (text is None or (free and task not in ("causal_lm", "masked_lm"))):
        goal, reason = _last(table, free), "the last column that could be one"
        free.remove(goal)
    if goal is not None:
        if target:
            draft.state("data.target", table.columns[goal])
        else:
            draft.guess("data.target", table.columns[goal], f"{reason}; or pass --target")
    if identity is not None:
        draft.guess("data.id", table.columns[identity], "names each sample, and is no feature")
    count, kind = _target(table, head, goal, text)
    if text is not None:
        return Facts.of_text(count, kind)
    return Facts(count, kind, _features(draft, table, head, free))


def _opened(
    draft: Draft, source: str, path: Path, target: str | None
) -> tuple[Table, dict[int, list[Any]]]:
    keys = {key: draft.values.get(f"data.{key}") for key in ("encoding", "quotes")}
    keys |= {source: path, "target": target and [target]}
    given: dict[str, Any] = {key: value for key, value in keys.items() if value is not None}
    data = DataSection.model_construct(**given)
    request = Request(data, LoadedModel(nn.Identity()), LossSection(name="mse"), False, [])
    try:
        table = FORMATS[source](request)
        return table, _head(table)
    except InputError as error:
        if "data.quotes" in str(error) and path.suffix.lower() != ".csv":
            draft.guess("data.quotes", False, "quotes are plain text in this file")
            return _opened(draft, source, path, target)
        raise InputError(str(error).replace("data.encoding", "--encoding")) from None


def _head(table: Table) -> dict[int, list[Any]]:
    """The first cells of each column that is not a saved index."""
    if all(is_number(name) for name in table.columns) and not _counts_up(table.columns):
        raise InputError(f"{table.path}: the first row holds numbers only. Add a header row.")
    head: dict[int, list[Any]] = {i: [] for i in range(len(table.columns)) if not table.is_index(i)}
    for _, cells in islice(table.chunks(), _HEAD_CHUNKS):
        for column, values in head.items():
            values.extend(cells[column])
    if not any(head.values()):
        raise InputError(f"{table.path}: there are no rows of data. Give a file that has some.")
    return head


def _counts_up(names: list[str]) -> bool:
    return names == [str(i) for i in range(len(names))]


def _named(table: Table, columns: list[int], names: Sequence[str]) -> int | None:
    return next((c for name in names for c in columns if loosely(table.columns[c]) == name), None)


def _is_id(name: str, cells: list[Any]) -> bool:
    written = [as_text(cell) for cell in cells]
    plain = not any(isinstance(cell, list | dict) for cell in cells)
    distinct = len(set(written)) == len(written) and not (_is_numeric(cells) and "." in written[0])
    return plain and (loosely(name) == "id" or (distinct and bool(_ID_NAME.fullmatch(name))))


def _is_numeric(cells: list[Any]) -> bool:
    """By the majority, so that a stray `n/a` is reported and does not cost the whole column."""
    if isinstance(cells[0], list):
        cells = leaves(cells[0])
    filled = [cell for cell in (as_text(cell).strip().lower() for cell in cells) if cell]
    return 2 * sum(is_number(cell) or cell in BOOLEANS for cell in filled) > len(filled)


def _text_column(
    table: Table, head: dict[int, list[Any]], free: list[int], wanted: bool
) -> int | None:
    words = [c for c in free if isinstance(head[c][0], str) and not _is_numeric(head[c])]
    if not words or (not wanted and sum(_is_numeric(head[c]) for c in free) > 1):
        return None
    if (named := _named(table, words, _TEXT_NAMES)) is not None:
        return named
    longest = max(words, key=lambda column: sum(len(as_text(cell)) for cell in head[column]))
    prose = sum(as_text(cell).count(" ") for cell in head[longest]) > len(head[longest])
    return longest if wanted or prose or len(words) == len(free) else None


def _last(table: Table, free: list[int]) -> int:
    """Columns in a numbered series, such as pixel0 to pixel63, are features."""
    if not free:
        raise InputError(
            f"{table.path}: its columns ({listing(table.columns)}) do not hold both features and "
            "a target. For a language model give a text file, or pass --loss causal_lm."
        )
    stems = {column: re.sub(r"\d+", "", table.columns[column]) for column in free}
    sizes = Counter(stems.values())
    return ([column for column in free if sizes[stems[column]] == 1] or free)[-1]


def _target(
    table: Table, head: dict[int, list[Any]], goal: int | None, other: int | None
) -> tuple[int, Target | None]:
    """The number of rows, and the kind of all their targets."""
    if goal is not None and isinstance(head[goal][0], list):
        values = table.read([goal], []).numbers[goal]
        binary = np.isin(values, (0, 1)).all()
        return len(values), Target(["0", "1"] if binary else None, values[0].size)
    column = other if goal is None else goal
    assert column is not None
    written = table.read([], [column]).texts[column]
    return len(written), None if goal is None else Target.of_cells(written)


def _features(
    draft: Draft, table: Table, head: dict[int, list[Any]], free: list[int]
) -> list[Form]:
    numeric = [column for column in free if _is_numeric(head[column])]
    if not numeric:
        raise InputError(
            f"{table.path}: no column of numbers is left for features among "
            f"{listing(table.columns)}. Name the target with --target."
        )
    if others := [table.columns[column] for column in free if column not in numeric]:
        names = [table.columns[column] for column in numeric]
        draft.guess("data.features", names, f"left out, as not numbers: {listing(others)}")
    else:
        draft.offer("data.features", ["a", "b*"], "by default every other column, in file order")
    draft.offer("data.scale", 0.5, "multiplies the features, as in training")
    if "model.checkpoint" in draft.values:
        draft.warnings.append(
            "The features go in as the file has them. If training scaled them, set data.scale."
        )
    shapes = [np.array(head[column][0], dtype=object).shape for column in numeric]
    width = sum(map(math.prod, shapes))
    own = shapes[0] if len(shapes) == 1 and shapes[0] else (width,)
    squares = [
        [c, side, side] for c in (1, 3) if c * (side := math.isqrt(width // c)) ** 2 == width
    ]
    reshaped = [Form.of_shape(shape, shape=shape) for shape in (*squares, [1, width], [width, 1])]
    return [Form.of_shape(own), *reshaped]
