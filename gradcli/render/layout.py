"""Fitting a table's columns to a terminal's width, without ever cutting a value short."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from textwrap import indent

import pandas as pd
from pandas.api.types import is_numeric_dtype
from rich.cells import cell_len, chop_cells

from gradcli.render.cells import cells

# The first to go, in this order. After them, columns go from the right.
_MINOR = (
    "forward_evals",
    "probes",
    "relative_stderr",
    "normalized_variance",
    "log_snr",
    "numel",
    "zero_fraction",
    "weight_norm",
    "tokens",
)


@dataclass
class Column:
    """A column as it will be printed. Its header and cells may hold line breaks."""

    name: str
    header: str
    cells: list[str]
    numeric: bool

    @property
    def width(self) -> int:
        return _width([self.header, *self.cells])

    def indent(self) -> None:
        self.header, *self.cells = (indent(text, " ") for text in (self.header, *self.cells))


@dataclass
class Layout:
    """Columns, the spaces between them, and a sentence for each thing that was left out.

    It is `whole` unless a column that varies was left out, or text was broken over lines.
    """

    columns: list[Column]
    gap: int = 2
    remarks: list[str] = field(default_factory=list)
    whole: bool = True

    @property
    def width(self) -> int:
        return sum(column.width + self.gap for column in self.columns) - self.gap


def fit(table: pd.DataFrame, width: int, keep: str | None) -> Layout:
    """Lay `table` out in `width` cells, one space apart. The first column and `keep` stay."""
    layout = Layout(
        [
            Column(str(name), str(name), _cells(table, str(name)), is_numeric_dtype(values))
            for name, values in table.items()
        ]
    )
    for _ in _narrowings(layout, table, width, keep):
        if layout.width <= width:
            break
    layout.gap = 1
    # A second space while there is room, first before the columns whose values fill them.
    for column in sorted(layout.columns[1:], key=lambda c: c.width - _width(c.cells)):
        if layout.width < width:
            column.indent()
    return layout


def _cells(table: pd.DataFrame, name: str) -> list[str]:
    """The two ends of a trend share one notation, so that they compare at a glance."""
    ends = [other for other in table if str(other).startswith(("first_", "last_"))]
    if name not in ends:
        return cells(table[name])
    return cells(pd.concat([table[end] for end in (name, *ends)]))[: len(table)]


def _width(texts: list[str]) -> int:
    return max((cell_len(line) for text in texts for line in text.split("\n")), default=0)


def _narrowings(
    layout: Layout, table: pd.DataFrame, width: int, keep: str | None
) -> Iterator[None]:
    """Narrow `layout` one step at a time, the least harmful first, pausing before each."""
    yield
    if len(table) == 1:
        _transpose(layout)
        _fold(layout.columns[1], width - layout.columns[0].width - layout.gap)
        return
    for column in layout.columns:
        column.header = column.name.replace("_", "\n")
    yield
    _drop_constants(layout, table, keep)
    yield
    layout.gap = 1
    yield
    _drop_prefix(layout)
    yield
    layout.whole = False
    texts = [c for c in layout.columns if not c.numeric and not c.name.endswith("trend")]
    unfolded = [list(column.cells) for column in texts]
    spare = [c for c in layout.columns[1:] if c.numeric and c.name != keep]
    minor = [c for name in _MINOR for c in spare if c.name == name]
    if layout.width - sum(column.width + layout.gap for column in minor) > width:
        for column in texts:
            _fold(column, width // 2)
        yield
    hidden: list[str] = []
    yield from _hide(layout, minor, hidden)
    yield from _refold(layout, texts, unfolded, width, least=width // 3)
    yield from _hide(layout, [c for c in reversed(spare) if c not in minor], hidden)
    yield from _refold(layout, texts, unfolded, width, least=0)


def _hide(layout: Layout, columns: list[Column], hidden: list[str]) -> Iterator[None]:
    for column in columns:
        layout.columns.remove(column)
        if hidden:
            layout.remarks.pop()
        hidden.append(column.name)
        layout.remarks.append(f"No room for {', '.join(hidden)}; --format csv has them.")
        yield


def _refold(
    layout: Layout, texts: list[Column], unfolded: list[list[str]], width: int, least: int
) -> Iterator[None]:
    """Fold the widest text first, as far as it takes to fit but not below `least`."""
    for column, original in sorted(zip(texts, unfolded), key=lambda pair: -pair[0].width):
        room = column.width - (layout.width - width)
        column.cells = list(original)
        _fold(column, max(room, least))
        yield


def _transpose(layout: Layout) -> None:
    """Show a single row as a list of names and values."""
    layout.columns = [
        Column("", "column", [column.name for column in layout.columns], numeric=False),
        Column("", "value", [column.cells[0] for column in layout.columns], numeric=True),
    ]


def _drop_constants(layout: Layout, table: pd.DataFrame, keep: str | None) -> None:
    constants = [
        column
        for column in layout.columns[1:]
        if column.name != keep and table[column.name].nunique(dropna=False) == 1
    ]
    if constants:
        layout.columns = [column for column in layout.columns if column not in constants]
        values = ", ".join(f"{c.name} {c.cells[0] or 'undefined'}" for c in constants)
        layout.remarks.append(f"In each row above: {values}.")


def _drop_prefix(layout: Layout) -> None:
    """Leave out the modules that all or most names start with, which tell few of them apart."""
    for column in layout.columns:
        if column.name != "name":
            continue
        names = column.cells
        counts = Counter(name[: dot.end()] for name in names for dot in re.finditer(r"\.", name))
        common = [prefix for prefix, count in counts.items() if 2 * count > len(names)]
        if prefix := max(common, key=len, default=""):
            every = counts[prefix] == len(names)
            mark = "" if every else "…"
            column.cells = [re.sub(f"^{re.escape(prefix)}", mark, name) for name in names]
            subject = "Each name starts with" if every else "A leading … stands for"
            layout.remarks.append(f"{subject} '{prefix}'.")


def _fold(column: Column, width: int) -> None:
    """Break long cells after a dot, slash or space where possible, and indent what follows."""
    width = max(width, 10)
    for row, cell in enumerate(column.cells):
        lines = [""]
        for word in re.split(r"(?<=[./ ])", cell):
            for piece in chop_cells(word, width - 1):
                if cell_len(lines[-1] + piece) > width:
                    lines.append(" ")
                lines[-1] += piece
        column.cells[row] = "\n".join(lines)
