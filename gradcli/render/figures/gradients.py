"""The panels of `sample-grads`, `grads`, `check` and `doctor`."""

from functools import partial

import numpy as np
import pandas as pd

from gradcli.render.figures.canvas import Panel
from gradcli.render.figures.marks import cloud, curves, histogram, profile, spreads
from gradcli.render.figures.scales import numbers
from gradcli.render.figures.trends import Trend


def sample_grads(table: pd.DataFrame) -> list[Panel | Trend]:
    if "clip" in table:
        return _clipping(table)
    if "name" in table:
        return _by_name(table)
    norms, unit = table["grad_norm"], "gradient norm"

    def against(column: str, name: str) -> partial[None]:
        return partial(cloud, x=table[column], y=norms, units=(name, unit), names=table["sample"])

    view: list[Panel | Trend] = [
        Trend(
            "Sample loss",
            "The median should fall; samples whose loss stays high are hard or mislabelled.",
            ["loss"],
        ),
        Trend(
            "Sample gradient norm",
            "A widening gap between the largest and the median means that a few samples take over.",
            ["grad_norm"],
        ),
        Panel(
            "Distribution of sample norms",
            "Samples far to the right pull hardest on the weights; a long tail is usual once a "
            "model is trained.",
            partial(histogram, values=norms, unit=unit),
        ),
        Panel(
            "Loss against norm",
            "Each dot is a sample: those at the top right are both wrong and influential, so check "
            "their labels first.",
            against("loss", "loss"),
        ),
    ]
    if "self_influence" in table:
        reading = "Samples at the top right stayed hard all through training, as wrong labels do."
        x, y, units = table["mean_loss"], table["self_influence"], ("mean loss", "self-influence")
        draw = partial(cloud, x=x, y=y, units=units, names=table["sample"])
        view.insert(2, Panel("Means over the checkpoints", reading, draw, over_training=True))
    if "tokens" in table and table["tokens"].nunique() > 1:
        reading = "Short texts tend to have larger norms, so compare samples of like length."
        view.append(Panel("Length against norm", reading, against("tokens", "tokens")))
    if "cosine" in table:
        reading = "Samples below zero pull against the mean gradient."
        units = (unit, "cosine to the mean gradient")
        draw = partial(cloud, x=norms, y=table["cosine"], units=units, kind="linear")
        view.append(Panel("Agreement with the mean gradient", reading, draw))
    return view


def _by_name(table: pd.DataFrame) -> list[Panel | Trend]:
    reading = "The dot is the median sample, and the bar holds the middle 90% of the samples."
    view: list[Panel | Trend] = [
        Trend("Gradient norm", "Each line is one part's median sample.", ["grad_norm"], ["name"]),
        spreads("Sample norms through the model", reading, table, "grad_norm", "gradient norm"),
    ]
    if "cosine" in table:
        cosines = spreads("Agreement with the mean gradient", reading, table, "cosine", "cosine")
        view.append(cosines)
    return view


def _clipping(table: pd.DataFrame) -> list[Panel | Trend]:
    names = {"cosine": "cosine", "norm_ratio": "length kept", "clipped_fraction": "share clipped"}
    lines = {name: (table["clip"], table[column]) for column, name in names.items()}
    return [
        Trend(
            "Clipped fraction",
            "Each line is the share of the samples that one norm clips.",
            ["clipped_fraction"],
            ["clip"],
        ),
        Panel(
            "What clipping does to the mean gradient",
            "Choose the smallest norm at which the cosine to the unclipped mean is still near 1.",
            partial(curves, lines=lines, units=("clipping norm", ""), kind="linear"),
        ),
    ]


def grads(table: pd.DataFrame) -> list[Panel | Trend]:
    norms, weights = numbers(table["grad_norm"]), numbers(table["weight_norm"])
    return [
        Trend(
            "Gradient norm",
            "A line that sinks or climbs far from the others is a layer that stalls or blows up.",
            ["grad_norm"],
            ["name"],
        ),
        profile(
            "Gradient flow",
            "Layers run from first to last down the page: a drop of several powers of ten towards "
            "the top means that gradient vanishes.",
            table["name"],
            norms / np.sqrt(numbers(table["numel"])),
            "gradient per weight, RMS",
        ),
        profile(
            "Gradient relative to the weights",
            "Multiply by the learning rate to get the share by which one step of plain gradient "
            "descent changes a layer.",
            table["name"],
            norms / weights,
            "gradient norm / weight norm",
        ),
    ]


def check(table: pd.DataFrame) -> list[Panel | Trend]:
    reading = "Errors near the precision of the dtype (1e-7 for float32) are only rounding."
    names = [f"{name} ({path})" for name, path in zip(table["name"], table["path"])]
    return [
        Trend("Relative error", reading, ["error"], ["name"]),
        profile("Error against plain autograd", reading, names, table["error"], "relative error"),
    ]
