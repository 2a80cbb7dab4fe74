"""Panels on a page, in one style whatever the caller's matplotlib settings are."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.transforms import Bbox

from gradcli.render.console import printable

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#222222", "#999999")
BLUE, ORANGE, RED, GREY = COLOURS[0], COLOURS[1], "#c62828", "#5f6b76"

_WIDTH, _MARGIN = 6.4, 0.12  # inches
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
        over_training: Whether it draws on all the checkpoints of a sweep.
    """

    title: str
    reading: str
    draw: Callable[[Axes], object]
    height: float = 3.0
    over_training: bool = False


def label(value: object, most: int = 36) -> str:
    """A user's name as one short line. Words are clipped first: names differ in their numbers."""
    text = f"{value:g}" if isinstance(value, float) else printable(str(value))
    text = re.sub("[\ufffe\uffff]", "\ufffd", text)  # which XML forbids
    for letters in range(12, 1, -1):
        if len(text) > most:
            text = re.sub(f"([a-z]{{{letters}}})[a-z]+", r"\1", text)
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 + 1 - most :]}"


def drawn(panels: Sequence[Panel], format: str, captions: bool = False) -> bytes:
    """The panels as one `png` or `svg`, with their titles and readings if `captions` is set."""
    columns = 1 if len(panels) < 3 else 2
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    above, below = (0.35, 0.5) if captions else (0, 0)
    heights = [max(panel.height for panel in row) + above + below for row in rows]
    with _styled():
        figure = Figure((_WIDTH * columns, sum(heights)))
        renderer, inches = FigureCanvasAgg(figure).get_renderer(), figure.dpi_scale_trans
        for row, height, top in zip(rows, heights, np.cumsum(heights[::-1])[::-1]):
            for column, panel in enumerate(row):
                left, bottom = column * _WIDTH + _MARGIN, top - height + below
                room = Bbox.from_extents(
                    left, bottom + _MARGIN, left + _WIDTH - 2 * _MARGIN, top - above - _MARGIN
                )
                axes = figure.add_axes((0, 0, 1, 1))
                panel.draw(axes)
                _fit(axes, room.transformed(inches), renderer)
                if captions:
                    write = partial(figure.text, left, transform=inches, va="top")
                    write(top - _MARGIN, panel.title, size=11, weight="bold")
                    write(bottom, textwrap.fill(panel.reading, _CAPTION_COLUMNS), color=GREY)
        file = io.BytesIO()
        figure.savefig(file, format=format, metadata={"Date": None})
    return file.getvalue()


def _fit(axes: Axes, room: Bbox, renderer: RendererBase) -> None:
    """Shrink `axes` until its labels and legend lie inside `room`, which is in pixels.

    Matplotlib's layout engines give a whole column the margins of its widest labels.
    """
    box, most = room, np.multiply(0.42, room.size)
    for _ in range(2):
        axes.set_position(box.transformed(axes.figure.transFigure.inverted()))
        outer = axes.get_tightbbox(renderer, for_layout_only=True) or box
        box = Bbox(room.get_points() + (box.get_points() - outer.get_points()).clip(-most, most))
    axes.set_position(box.transformed(axes.figure.transFigure.inverted()))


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
