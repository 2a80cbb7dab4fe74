"""The kinds of plot that the analyses share. None grows with the number of samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator

from gradcli.render.figures.canvas import BLUE, COLOURS, GREY, ORANGE, RED, Panel, label
from gradcli.render.figures.scales import Kind, Scale, numbers, short

_NAMED_ROWS = 32
_MOST_POINTS = 4000
_MOST_LINES = 60
_LEGEND_ROWS = 18
_GRID = 150
_MOST_CELLS = 400


def profile(
    title: str,
    reading: str,
    names: Any,
    values: Any,
    unit: str,
    interval: tuple[Any, Any] | None = None,
    kind: Kind = "auto",
) -> Panel:
    """A dot per name, the first at the top, with an optional line for each one's interval."""
    names, values = list(names), numbers(values)
    bounds = [numbers(bound) for bound in interval or ()]

    def draw(axes: Axes) -> None:
        scale, rows = Scale(np.concatenate([values, *bounds]), kind), np.arange(len(names))
        many, missing = len(names) > _NAMED_ROWS, np.isnan(values)
        dots: dict[str, Any] = {"ls": "", "ms": 3 if many else 6, "rasterized": len(names) > 1000}
        if bounds:
            low, high = map(scale, bounds)
            axes.hlines(rows, low, high, color=BLUE, alpha=0.35, lw=1 if many else 4)
        for chosen, colour in ((values >= 0, BLUE), (values < 0, ORANGE)):
            axes.plot(scale(values[chosen]), rows[chosen], marker="o", color=colour, **dots)
        if not scale.logarithmic:
            axes.axvline(0, color=GREY, lw=0.8)
            if not many and not bounds:
                axes.hlines(rows, 0, values, color=BLUE, alpha=0.5, lw=1)
        dots |= {"transform": axes.get_yaxis_transform(), "clip_on": False, "in_layout": False}
        axes.plot(np.ones(missing.sum()), rows[missing], marker="x", color=RED, **dots)
        scale.mark(axes.xaxis, unit)
        if missing.all():
            axes.set(xticks=[], xlim=(0, 1))
        name_ticks(axes.yaxis, names, _NAMED_ROWS if not many else 20)
        axes.set_ylim(len(names) * 1.02 - 0.5, -0.5 - len(names) * 0.02)
        remarks = [f"× {missing.sum():,} undefined or not finite"] if missing.any() else []
        if many and not missing.all():
            remarks.insert(0, f"largest of {len(names):,}: {label(names[np.nanargmax(values)])}")
        remark(axes, "\n".join(remarks))

    return Panel(title, reading, draw, max(1.7, 1 + 0.16 * min(len(names), _NAMED_ROWS)))


def spreads(title: str, reading: str, table: pd.DataFrame, column: str, unit: str) -> Panel:
    """Each name's median of `column`, and the range of its middle 90%."""
    groups = pd.Series(numbers(table[column])).groupby(table["name"].to_numpy(), sort=False)
    low, middle, high = (groups.quantile(share) for share in (0.05, 0.5, 0.95))
    return profile(title, reading, middle.index, middle, unit, (low, high))


def histogram(axes: Axes, values: Any, unit: str, counted: str = "samples") -> None:
    """With the median marked, and a tick under each of the largest, which a bar would hide."""
    values = numbers(values)
    finite = np.sort(values[~np.isnan(values)])
    scale = Scale(finite)
    if finite.size:
        places = scale(finite)
        margin = 0 if np.ptp(places) > 1e-9 * abs(places[0]) else abs(places[0]) / 10 or 1
        bins = int(np.clip(2 * np.sqrt(finite.size), 9, 60))
        counts, edges = np.histogram(places, bins, (places[0] - margin, places[-1] + margin))
        axes.stairs(counts, edges, fill=True, color=BLUE, alpha=0.85)
        axes.vlines(edges, 0, np.append(counts, 0), color="white", lw=0.5)
        axes.plot(places[-10:], np.zeros(10)[: len(places)], "|", color=COLOURS[6], ms=14)
        median = float(f"{np.median(finite):.3g}")
        axes.axvline(scale([median])[0], color=ORANGE, label=f"median {short(median)}")
        axes.legend(loc="best")
    scale.mark(axes.xaxis, unit)
    Scale([]).mark(axes.yaxis, counted)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    left_out(axes, len(values) - len(finite))


def cloud(
    axes: Axes, x: Any, y: Any, units: tuple[str, str], names: Any = None, kind: Kind = "auto"
) -> None:
    """A scatter plot, in which the three highest points carry their `names`.

    Of many points, one is drawn for each cell of a fine grid, so that no outlier is lost.
    """
    across, up = Scale(x), Scale(y, kind)
    points = np.column_stack([across(x), up(y)])
    (rows,) = np.nonzero(~np.isnan(points).any(1))
    left_out(axes, len(points) - len(rows))
    shown, shade = points[rows], np.full(len(rows), 0.8 if len(rows) < 100 else 0.35)
    if len(rows) > _MOST_POINTS:
        cells = ((shown - shown.min(0)) / np.maximum(np.ptp(shown, axis=0), 1e-300) * _GRID) // 1
        _, first, counts = np.unique(cells @ [_GRID + 1, 1], return_index=True, return_counts=True)
        shown, shade = shown[first], 0.25 + 0.75 * np.log(counts) / np.log(counts.max() + 1)
    if len(rows):
        size = 24 if len(rows) < 100 else 9
        colours = np.column_stack([np.tile(to_rgb(BLUE), (len(shade), 1)), shade])
        axes.scatter(shown[:, 0], shown[:, 1], size, colours, lw=0, rasterized=len(shown) > 300)
    if names is not None:
        highest = rows[np.argsort(-points[rows, 1], kind="stable")[:3]]
        for place, row in enumerate(highest[np.argsort(points[highest, 0])]):
            axes.annotate(
                label(np.asarray(names)[row], 12),
                tuple(points[row]),
                (22 * (place - 1), 20 if place == 1 else 10),
                textcoords="offset points",
                size=8,
                ha="center",
                arrowprops={"arrowstyle": "-", "color": GREY, "lw": 0.6, "shrinkA": 0},
            )
        axes.margins(0.08, 0.2)
    across.mark(axes.xaxis, units[0])
    up.mark(axes.yaxis, units[1])


def curves(
    axes: Axes,
    lines: Mapping[str, tuple[Any, Any]],
    units: tuple[str, str],
    kind: Kind = "auto",
    across_kind: Kind = "auto",
) -> None:
    """A line through each name's (x, y). More than a legend holds are coloured by their order."""
    across = Scale(np.concatenate([numbers(x) for x, _ in lines.values()]), across_kind)
    up = Scale(np.concatenate([numbers(y) for _, y in lines.values()]), kind)
    names, handles = list(lines), []
    pen: dict[str, Any]
    many = len(names) > _LEGEND_ROWS
    for number in evenly(len(names), _MOST_LINES):
        x, y = (numbers(values) for values in lines[names[number]])
        order = np.argsort(x, kind="stable")[evenly(len(x), _MOST_POINTS)]
        if many:
            pen = {"color": colormaps["viridis"](number / (len(names) - 1))}
        else:
            dashes, colour = divmod(number, len(COLOURS))
            pen = {"color": COLOURS[colour], "linestyle": ("-", "--", ":")[dashes]}
        marker = "o" if len(x) <= (2 if many else 40) else ""
        handles += axes.plot(across(x[order]), up(y[order]), marker=marker, lw=1.3, **pen)
    if many:
        bar = _colour_bar(axes, ScalarMappable(cmap="viridis"))
        chosen = evenly(len(names), 6)
        texts = [label(names[number], 28) for number in chosen]
        bar.set_ticks(chosen / (len(names) - 1), labels=texts, size=8)
        bar.ax.invert_yaxis()
    elif any(names):
        texts, spacing = [label(name, 28) for name in names], 0.5 if len(names) < 12 else 0.1
        axes.legend(handles, texts, loc="upper left", bbox_to_anchor=(1, 1), labelspacing=spacing)
    across.mark(axes.xaxis, units[0])
    up.mark(axes.yaxis, units[1])
    left_out(axes, sum(int(np.isnan(numbers(y)).sum()) for _, y in lines.values()))


def lines_by(
    table: pd.DataFrame, keys: Sequence[str], x: str, y: str
) -> dict[str, tuple[Any, Any]]:
    """The columns `x` and `y` for each value of those `keys` that vary, as `curves` takes them."""
    keys = [key for key in keys if key in table and table[key].nunique(dropna=False) > 1]
    if not keys:
        return {"": (table[x], table[y])}
    return {
        ", ".join(
            value if isinstance(value, str) else f"{key} {value:g}"
            for key, value in zip(keys, values)
            if not pd.isna(value)
        ): (rows[x], rows[y])
        for values, rows in table.groupby(keys, sort=False, dropna=False)
    }


def heat(axes: Axes, table: pd.DataFrame, row: str, column: str, value: str, unit: str) -> None:
    """A matrix as colours. Where a cell stands for several entries, it shows their largest."""
    (rows, row_names), (columns, column_names) = (pd.factorize(table[key]) for key in (row, column))
    height, width = (min(len(names), _MOST_CELLS) for names in (row_names, column_names))
    cells = np.full((height, width), np.nan)
    places = rows * height // len(row_names), columns * width // len(column_names)
    np.fmax.at(cells, places, numbers(table[value]))
    extent = (-0.5, len(column_names) - 0.5, len(row_names) - 0.5, -0.5)
    image = axes.imshow(cells, "Blues", aspect="auto", interpolation="nearest", extent=extent)
    Scale([]).mark(_colour_bar(axes, image).ax.yaxis, unit)
    name_ticks(axes.yaxis, row_names, 12)
    name_ticks(axes.xaxis, column_names, 12, slanted=True)
    axes.set(xlabel=column, ylabel=row)
    axes.grid(False)


def _colour_bar(axes: Axes, colours: ScalarMappable) -> Colorbar:
    return axes.figure.colorbar(colours, cax=axes.inset_axes((1.02, 0, 0.025, 1)))


def name_ticks(axis: Axis, names: Any, most: int, slanted: bool = False) -> None:
    """Label the places 0, 1, ... with `most` of their names, `slanted` if they would collide."""
    places = evenly(len(names), most)
    texts = [label(names[place], 28 if slanted else 36) for place in places]
    if slanted and max(map(len, texts)) * len(texts) > 48:
        axis.set_ticks(places, texts, size=8, rotation=30, ha="right", rotation_mode="anchor")
    else:
        axis.set_ticks(places, texts, size=8)


def evenly(count: int, most: int) -> np.ndarray:
    """At most `most` of the numbers under `count`, the first and the last among them."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def remark(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="right", size=8, color=GREY)


def left_out(axes: Axes, count: int) -> None:
    if count:
        remark(axes, f"{count:,} not shown: undefined or not finite")
