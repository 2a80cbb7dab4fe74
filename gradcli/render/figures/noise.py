"""The panels of `variance`."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from gradcli.render.figures.canvas import BLUE, ORANGE, Panel
from gradcli.render.figures.marks import histogram, name_ticks, profile, remark, spreads
from gradcli.render.figures.scales import Scale, numbers, short
from gradcli.render.figures.trends import Trend

_SNR = "signal-to-noise ratio"
_SHARES = {"fraction": "weights", "signal_fraction": "signal", "noise_fraction": "noise"}


def variance(table: pd.DataFrame) -> list[Panel | Trend]:
    if "snr_low" in table:
        return [
            Trend(
                "Share of weights with signal",
                "Each line is the share of the weights whose own signal-to-noise ratio reaches a "
                "level; all fall as training converges.",
                ["fraction"],
                ["level"],
                _reaching,
            ),
            Panel(
                "Histogram of the weights' signal-to-noise ratios",
                "For each power of ten, the bars give its share of the weights, of the signal and "
                "of the noise; below 1, noise exceeds signal.",
                partial(_decades, table=table),
            ),
        ]
    if "noise_scale_low" in table:
        return [
            Trend(
                "Noise scale",
                "It usually grows as the loss falls, so larger batches pay later; low and high "
                "bound its 95% interval.",
                ["noise_scale", "noise_scale_low", "noise_scale_high"],
            ),
            Panel(
                "Noise scale",
                "Noise equals signal at the marked batch size, with its 95% interval shaded; "
                "batches well beyond it gain little.",
                partial(_noise_scale, row=table.iloc[0]),
            ),
        ]
    title = "Signal-to-noise ratio"
    trend = Trend(
        title,
        "Each line is a layer; it falls as the samples stop agreeing on a direction.",
        ["snr"],
        ["name"],
    )
    if "bucket" in table:
        reading = "The dot is the median bucket, and the bar holds the middle 90% of the buckets."
        return [
            trend,
            spreads(title, reading, table, "snr", _SNR),
            Panel(
                "Distribution of the buckets' variance",
                "A wide spread means that the noise sits in a few buckets.",
                partial(histogram, values=table["variance"], unit="variance", counted="buckets"),
            ),
        ]
    return [
        trend,
        profile(
            title,
            "The further left a layer is, the less the draws agree on its gradient and the larger "
            "the batch that it needs.",
            table["name"],
            table["snr"],
            _SNR,
        ),
        profile(
            "Gradient variance",
            "The layers furthest right have the noisiest gradient per weight.",
            table["name"],
            table["variance"],
            "variance per weight",
        ),
    ]


def _reaching(table: pd.DataFrame) -> pd.DataFrame:
    """For each checkpoint and level, the `fraction` of the weights at that level or above."""
    shares = {
        f"SNR ≥ {level:g}": (table["fraction"] * (table["snr_low"] > level / 2))
        .groupby(table["checkpoint"], sort=False)
        .sum()
        for level in (1e-4, 1e-3, 1e-2, 1e-1, 1)
    }
    return pd.concat(shares, names=["level"]).rename("fraction").reset_index()


def _decades(axes: Axes, table: pd.DataFrame) -> None:
    lows = table["snr_low"].to_numpy(dtype=float)
    named = {0: "no signal", np.inf: "no noise"}
    names = ["always 0" if np.isnan(low) else named.get(low) or short(low) for low in lows]
    for number, (column, name) in enumerate(_SHARES.items()):
        places = np.arange(len(table)) + 0.28 * (number - 1)
        axes.bar(places, np.nan_to_num(numbers(table[column])), 0.28, label=name)
    name_ticks(axes.xaxis, names, 20, slanted=True)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel=f"{_SNR} of one weight, from", ylabel="share")
    axes.xaxis.grid(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _noise_scale(axes: Axes, row: pd.Series) -> None:
    """The signal's share of the squared norm of a batch's gradient: B / (B + noise scale)."""
    figures = numbers(row[["noise_scale", "noise_scale_low", "noise_scale_high"]].tolist())
    middle, low, high = figures
    known = figures[figures > 0]
    if not known.size:
        flat = not row["variance"] > 0
        text = "The gradient is the same in every draw." if flat else "Not resolved by these draws."
        axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes)
        axes.set_axis_off()
        return
    batches = np.geomspace(min(1, known.min() / 10), max(100, 30 * known.max()), 100)
    scale, places = Scale(batches), Scale(batches)(batches)
    most = batches / (batches + np.nan_to_num(low))
    least = batches / (batches + (high if high > 0 else np.inf))
    axes.fill_between(places, least, most, color=BLUE, alpha=0.15, lw=0)
    texts = [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in figures]
    if middle > 0:
        axes.plot(places, batches / (batches + middle), color=BLUE)
        axes.plot(scale([middle]), [0.5], "o", color=BLUE, ms=8, zorder=3)
    ends = scale([low if low > 0 else batches[0], high if high > 0 else batches[-1]])
    axes.plot(ends, [0.5, 0.5], color=ORANGE, lw=3)
    bound = f"at least {texts[1]}; " if low > 0 else ""
    resolved = f"{texts[0]} (95% interval: {texts[1]} to {texts[2]})"
    remark(axes, resolved if high > 0 else f"{bound}not resolved with {row['draws']:,} draws")
    scale.mark(axes.xaxis, "batch size")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylabel="share of signal in the gradient", ylim=(0, 1), xlim=places[[0, -1]])
