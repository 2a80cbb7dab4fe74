"""The panels of `buckets`, `quantize`, `tract` and `implicit`."""

from functools import partial

import pandas as pd

from gradcli.render.figures.canvas import Panel, label
from gradcli.render.figures.marks import curves, histogram, lines_by, profile, spreads
from gradcli.render.figures.scales import Kind
from gradcli.render.figures.trends import Trend


def buckets(table: pd.DataFrame) -> list[Panel | Trend]:
    tails = "A normal distribution has a kurtosis of 3; heavier tails need more bits."
    trend = Trend("Kurtosis", tails, ["kurtosis"])
    if "bucket" not in table:
        columns = ["mean", "sigma", "max_abs", "kurtosis"]
        values = table[columns].iloc[0].tolist()
        return [trend, profile("Pooled shape of the buckets", tails, columns, values, "value")]
    return [
        Trend("Bucket norm", "Each line is one part's median bucket.", ["norm"], ["name"]),
        trend,
        spreads(
            "Bucket norms",
            "The dot is the median bucket, and the bar holds the middle 90% of the buckets.",
            table,
            "norm",
            "norm",
        ),
        Panel(
            "Shape of the buckets",
            tails,
            partial(histogram, values=table["kurtosis"], unit="kurtosis", counted="buckets"),
        ),
    ]


def quantize(table: pd.DataFrame) -> list[Panel | Trend]:
    setting = ["scheme", "bits", "bucket_size"]
    if "level" in table:
        reading = "Each line is a setting's levels; a fitted one crowds them where entries are."
        return [
            Trend("Level", "Each line is a setting's median level.", ["level"], setting),
            Panel("Quantization levels", reading, _curves(table, setting, "index", "level")),
        ]
    schemes, cost = ["scheme", "bucket_size"], "bits_per_coordinate"
    table = table.assign(added_noise=table["inflation"] - 1)
    return [
        Trend(
            "Added noise",
            "Each line is the inflation, less 1, of the best setting at that number of bits.",
            ["added_noise"],
            ["bits"],
            _best_settings,
        ),
        Panel(
            "Noise added to a minibatch",
            "This is inflation less 1: below 0.1, rounding adds under a tenth to the noise that a "
            "minibatch has anyway.",
            _curves(table, schemes, cost, "added_noise"),
        ),
        Panel(
            "Variance added to the gradient",
            "The lowest line at a given number of bits is the best scheme at that cost.",
            _curves(table, schemes, cost, "relative_variance"),
        ),
    ]


def _best_settings(table: pd.DataFrame) -> pd.DataFrame:
    least = table.groupby(["checkpoint", "bits"], sort=False)["inflation"].min()
    return (least - 1).rename("added_noise").reset_index()


def tract(table: pd.DataFrame) -> list[Panel | Trend]:
    if "eigenvalue" in table:
        reading = "The steeper the fall, the more uneven the inputs and the more TrAct changes."
        draw = _curves(table, ["layer", "group"], "index", "eigenvalue", "linear")
        return [
            Trend("Eigenvalue", "Each line is a layer's median.", ["eigenvalue"], ["layer"]),
            Panel("Eigenvalues of the layer's inputs", reading, draw),
        ]
    names = [f"{label(name, 20)}, λ {lam:g}" for name, lam in zip(table["layer"], table["lambda"])]
    turning = "Near 1, TrAct only rescales the gradient; the lower, the more it turns it."
    view: list[Panel | Trend] = [
        Trend("Cosine", turning, ["cosine"], ["layer", "lambda"]),
        profile("Cosine to the plain gradient", turning, names, table["cosine"], "cosine"),
        profile(
            "Length of TrAct's gradient",
            "Divide the layer's learning rate by this to keep the length of its steps.",
            names,
            table["norm_ratio"],
            "norm over the plain gradient's",
        ),
    ]
    if "speedup" in table:
        trials = table.drop_duplicates("lambda")
        view.append(
            profile(
                "Trial: steps to the same loss",
                "Fewer is faster; each run has its own best learning rate.",
                [f"{run}, λ {lam:g}" for lam in trials["lambda"] for run in ("plain", "TrAct")],
                trials[["steps_plain", "steps_tract"]].to_numpy(dtype=float).ravel(),
                "steps",
            )
        )
    return view


def implicit(table: pd.DataFrame) -> list[Panel | Trend]:
    # A solver is part of a setting only for the implicit backward.
    table = table.assign(solver=table["solver"].where(table["method"] == "ift"))
    keys, cost = ["method", "solver", "tau"], "backward_evals"
    return [
        Trend(
            "Relative error",
            "Each line is one backward setting; a rise means that it no longer suffices.",
            ["relative_error"],
            [*keys, "steps"],
        ),
        Panel(
            "Error of each backward",
            "The setting nearest the bottom left gives the truest gradient for the least work.",
            _curves(table, keys, cost, "relative_error"),
        ),
        Panel(
            "Direction of each backward",
            "A cosine near 1 to the exact gradient is usually enough to train with.",
            _curves(table, keys, cost, "cosine", kind="linear"),
        ),
    ]


def _curves(
    table: pd.DataFrame,
    keys: list[str],
    x: str,
    y: str,
    across_kind: Kind = "auto",
    kind: Kind = "auto",
) -> partial[None]:
    units = (x.replace("_", " "), y.replace("_", " "))
    lines = lines_by(table, keys, x, y)
    return partial(curves, lines=lines, units=units, kind=kind, across_kind=across_kind)
