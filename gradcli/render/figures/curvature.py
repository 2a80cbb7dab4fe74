"""The panels of `hessian-diag`, `spectrum` and `jacobian`."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from gradcli.render.figures.canvas import BLUE, Panel
from gradcli.render.figures.marks import heat, histogram, profile, spreads
from gradcli.render.figures.scales import Scale, numbers
from gradcli.render.figures.trends import Trend

_STRONGEST = 20


def hessian_diag(table: pd.DataFrame) -> list[Panel | Trend]:
    trace, error = (numbers(table[c]) / numbers(table["numel"]) for c in ("trace", "trace_stderr"))
    view: list[Panel | Trend] = [
        Trend(
            "Curvature trace",
            "A rising line means that the loss sharpens along that layer, which calls for smaller "
            "steps.",
            ["trace"],
            ["name"],
        ),
        profile(
            "Curvature per weight",
            "The loss bends most sharply along the layers furthest right, so they limit the step "
            "size; an estimate has a bar of two standard errors.",
            table["name"],
            trace,
            "mean of the diagonal",
            (trace - 2 * error, trace + 2 * error) if (error > 0).any() else None,
        ),
    ]
    if (shares := table["negative_fraction"]).gt(0).any():
        reading = "Along these weights the loss curves downward, so this point is not a minimum."
        unit = "share of the diagonal below zero"
        view.append(
            profile("Negative curvature", reading, table["name"], shares, unit, None, "linear")
        )
    return view


def spectrum(table: pd.DataFrame) -> list[Panel | Trend]:
    step = "Gradient descent is stable for step sizes under 2 over the largest eigenvalue"
    if "weight" in table:
        reading = f"{step}, and any weight below zero means that this point is not a minimum."
        return [
            Trend("Eigenvalue", f"{step}.", ["eigenvalue"]),
            Panel("Density of the eigenvalues", reading, partial(_density, table=table)),
        ]
    values, residuals = numbers(table["eigenvalue"]), numbers(table["residual"])
    names = [f"index {index:,}" for index in table["index"]]
    return [
        Trend("Eigenvalue", f"{step}.", ["eigenvalue"], ["index"]),
        profile(
            "Extreme eigenvalues",
            f"{step}, and a negative one means that this point is not a minimum.",
            names,
            values,
            "eigenvalue",
            (values - residuals, values + residuals),
            "linear",
        ),
    ]


def _density(axes: Axes, table: pd.DataFrame) -> None:
    rows = np.column_stack([numbers(table["eigenvalue"]), numbers(table["weight"])])
    values, weights = rows[~np.isnan(rows).any(1)].T
    shares, edges = np.histogram(values, 60, weights=weights)
    (filled,) = np.nonzero(shares > 1e-12)
    up = Scale([*shares[filled], 1.0, 0.01])
    axes.bar(edges[filled], up(shares[filled]), np.diff(edges)[filled], align="edge", color=BLUE)
    Scale([]).mark(axes.xaxis, "eigenvalue")
    up.mark(axes.yaxis, "share of the eigenvalues")


def jacobian(table: pd.DataFrame) -> list[Panel | Trend]:
    if "feature" in table:
        return _by_feature(table)
    title, unit = "Jacobian sensitivity", "spectral norm"
    trend = Trend(
        "Jacobian spectral norm",
        "A rise means that small changes move the outputs more than they did.",
        ["spectral_norm"],
        ["name"],
    )
    if "name" in table:
        reading = "The outputs are most sensitive to those on the right; bars hold 90% of samples."
        return [trend, spreads(title, reading, table, "spectral_norm", unit)]
    reading = (
        "A small change to a sample moves its outputs by up to this many times its size, so "
        "samples far to the right are the most fragile."
    )
    draw = partial(histogram, values=table["spectral_norm"], unit=unit)
    return [trend, Panel(title, reading, draw)]


def _by_feature(table: pd.DataFrame) -> list[Panel | Trend]:
    unit = "mean absolute derivative"
    means = table.groupby("feature", sort=False)["mean_abs"].mean()
    strongest = means.sort_values(ascending=False).head(_STRONGEST)
    return [
        Trend("Sensitivity", "The lines run over all pairs of output and feature.", ["mean_abs"]),
        profile(
            "The features that move the outputs most",
            "Each dot is a feature's derivative, averaged in size over the samples and outputs.",
            strongest.index,
            strongest,
            unit,
        ),
        Panel(
            "Sensitivity of each output to each feature",
            "The darker a cell, the more that feature moves that output.",
            partial(heat, table=table, row="output", column="feature", value="mean_abs", unit=unit),
        ),
    ]
