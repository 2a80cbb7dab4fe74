"""Panels on a page, in one style whatever the caller's matplotlib settings are."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import cycler, font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradcli.render.console import printable

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#222222", "#999999")
BLUE, ORANGE, RED, GREY = COLOURS[0], COLOURS[1], "#c62828", "#5f6b76"

_WIDTH = 6.4
_CAPTION_COLUMNS = 92
# Matplotlib's own font has no Chinese, Japanese or Korean.
_CJK_FONT = re.compile(r"Noto Sans CJK|Source Han Sans|PingFang|Hiragino Sans|YaHei|WenQuanYi")
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#aab2ba",
    "axes.grid": True,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#e8ebee",
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.markersize": 4,
    "savefig.dpi": 130,
    "svg.fonttype": "none",
    "svg.hashsalt": "gradcli",
    "text.parse_math": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


@dataclass(frozen=True)
class Panel:
    """One plot.

    Attributes:
        reading: One sentence on how to read it.
        height: In inches.
        over_training: Whether it shows a trend over checkpoints.
    """

    title: str
    reading: str
    draw: Callable[[Axes], object]
    height: float = 3.0
    over_training: bool = False


def label(value: object, most: int = 36) -> str:
    """A user's name as one short line. Its end is kept, since that is where names differ."""
    text = f"{value:g}" if isinstance(value, float) else printable(str(value))
    text = re.sub("[\ufffe\uffff]", "\ufffd", text)  # which XML forbids
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 + 1 - most :]}"


def drawn(panels: Sequence[Panel], format: str, captions: bool = False) -> bytes:
    """The panels as one `png` or `svg`, with their titles and readings if `captions` is set."""
    columns = 1 if len(panels) < 3 else 2
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [max(panel.height for panel in row) + 0.8 * captions for row in rows]
    with _styled():
        figure = Figure((_WIDTH * columns, sum(heights)), layout="constrained")
        places = figure.subfigures(len(rows), columns, squeeze=False, height_ratios=heights)
        for panel, place in zip(panels, places.flat):
            panel.draw(place.add_subplot())
            if captions:
                place.suptitle(panel.title, x=0.015, ha="left", size=11, weight="bold")
                reading = textwrap.fill(panel.reading, _CAPTION_COLUMNS)
                place.supxlabel(reading, x=0.015, ha="left", size=8.5, color=GREY)
        file = io.BytesIO()
        figure.savefig(file, format=format, metadata={"Date": None})
    return file.getvalue()


@contextmanager
def _styled() -> Iterator[None]:
    cjk = {font.name for font in font_manager.fontManager.ttflist if _CJK_FONT.search(font.name)}
    style: dict[str, Any] = {**_STYLE, "font.family": ["DejaVu Sans", *sorted(cjk), "sans-serif"]}
    with (
        matplotlib.style.context(style, after_reset=True),
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
    ):
        warnings.filterwarnings("ignore", r"Glyph .* missing|Matplotlib currently does not support")
        yield
