"""`variance`: how noisy is the gradient, and which batch size does that call for?"""

from collections.abc import Collection
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gradcli.analyses.draws import Draws
from gradcli.analyses.grouping import grouped
from gradcli.analyses.noise import Decades, bucket_sums, noise_scale_interval, noise_table
from gradcli.analyses.preconditioning import analyse_gradients
from gradcli.analyses.saving import Destination, saving
from gradcli.analyses.sweep import swept
from gradcli.arguments import require_choice, require_count
from gradcli.engine.engine import Engine
from gradcli.engine.gradients import Gradients
from gradcli.engine.memory import require_rows
from gradcli.engine.moments import Moments
from gradcli.engine.tally import Rows
from gradcli.errors import counted
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result


@swept
def variance(
    problem: Problem,
    by: str = "param",
    *,
    draw_size: int = 1,
    draws: int | None = None,
    bucket_size: int = 1024,
    save: Destination = None,
    **options: Unpack[Options],
) -> Result:
    """The mean, variance, signal-to-noise ratio and noise scale of the gradient over draws.

    Args:
        problem: What to analyse.
        by: A row per `param`, `layer` or `bucket`; one for the `model`, with an interval for the
            noise scale; or one per decade of the coordinates' own `snr`.
        draw_size: A draw is the mean gradient of this many samples.
        draws: Use at most this many draws, from a seeded shuffle.
        bucket_size: The number of consecutive coordinates in a row, under `by="bucket"`.
        save: A `.safetensors` or `.npy` file for every coordinate's mean and variance.
        **options: Overrides of the problem's settings.
    """
    require_choice("by", by, ("param", "layer", "model", "bucket", "snr"))
    require_count("draw_size", draw_size)
    require_count("bucket_size", bucket_size)
    if draws is not None:
        require_count("draws", draws, 2)

    def body(engine: Engine) -> Result:
        session = engine.session
        with saving(session, save, ("mean", "variance")) as file:
            if by == "bucket":
                require_rows(sum(engine.sizes.values()) // bucket_size, 24, "Raise --bucket-size.")
            drawn = Draws(engine, draw_size, draws)
            moments, views = empty_moments(engine), Views(engine, drawn, [by], bucket_size)
            drawn.fold("variance", moments, lambda batch: moments.add(batch.pieces, len(batch)))
            for name in engine.sizes:
                mean, var = moments.pop(name)
                views.add(name, mean, var)
                if file is not None:
                    file.write(name, [0], mean)
                    file.write(name, [1], var)
            return views.result(by)

    return analyse_gradients(problem, options, body, draw_size == 1, minibatches=draw_size > 1)


def empty_moments(engine: Engine) -> Moments:
    """Totals for every parameter, if there is room for them."""
    engine.reserve(Moments.BYTES, "The mean and variance")
    return Moments(engine)


class Views:
    """Reduces each parameter's mean and variance to what the `wanted` values of `by` need."""

    def __init__(
        self, engine: Engine, drawn: Draws, wanted: Collection[str], bucket_size: int = 1024
    ) -> None:
        self._engine, self._drawn, self._wanted = engine, drawn, wanted
        self._size = bucket_size if "bucket" in wanted else 1 << 14
        self._decades = Decades(engine.session.device)
        self._sums: dict[str, np.ndarray] = {}
        self._means: dict[str, Tensor] = {}

    def add(self, name: str, mean: Tensor, var: Tensor) -> None:
        self._sums[name] = bucket_sums(mean, var, self._drawn.count, self._size)
        if "snr" in self._wanted:
            self._decades.add(mean, var)
        if "model" in self._wanted:
            self._means[name] = mean.clone()

    def result(self, by: str) -> Result:
        """One view. That by `model` takes a pass."""
        drawn = self._drawn
        whole = _table(self._sums, "model", drawn)
        if not np.isfinite(whole[["mean_norm", "variance"]].to_numpy()).all():
            drawn.stop_on_nonfinite()
        if by == "model":
            interval = _interval(self._engine, drawn, self._means, whole.iloc[0])
            whole["noise_scale_low"], whole["noise_scale_high"] = interval
        summary, notes = _summary(whole.iloc[0]), list(drawn.notes)
        if by == "snr":
            return Result(self._decades.table(), "", summary, notes)
        table = whole if by == "model" else _table(self._sums, by, drawn)
        return Result(table, "", summary, notes, rank_by="variance")


def _table(sums: dict[str, np.ndarray], by: str, drawn: Draws) -> pd.DataFrame:
    if by == "bucket":
        rows = np.concatenate(list(sums.values()))
        labels = {
            "name": np.repeat(list(sums), [len(runs) for runs in sums.values()]),
            "bucket": np.concatenate([np.arange(len(runs)) for runs in sums.values()]),
        }
    else:
        names, numbers = grouped(sums, by)
        totals = np.stack([runs.sum(0) for runs in sums.values()])
        rows = np.zeros((len(names), totals.shape[1]))
        np.add.at(rows, numbers, totals)
        labels = {"name": np.array(names)}
    return pd.concat([pd.DataFrame(labels), noise_table(rows, drawn.count, drawn.size)], axis=1)


def _interval(
    engine: Engine, drawn: Draws, means: dict[str, Tensor], whole: pd.Series
) -> tuple[float, float]:
    """A second pass, for each draw's squared norm and its inner product with the mean."""
    if not whole["variance"] > 0:
        return (0.0, 0.0) if whole["mean_norm"] > 0 else (np.nan, np.nan)
    # The noise is a difference of these two, which float32 loses where the signal dwarfs it.
    exact = whole["snr"] > 10
    direction = means if exact else engine.direction(means)
    length = torch.stack([part.norm(dtype=torch.float64) for part in direction.values()]).norm()
    scale = drawn.count * whole["mean_norm"] / float(length) if length else 0.0
    rows = Rows(np.sort(drawn.positions[:: drawn.size]))

    def add(gradients: Gradients) -> None:
        gradients = gradients.double() if exact else gradients
        squares, dots = gradients.squares().sum(1), scale * gradients.dots(direction).sum(1)
        rows.put(gradients.positions, {"squares": squares, "dots": dots})

    drawn.fold("interval", rows, add)
    return noise_scale_interval(rows.columns["squares"], rows.columns["dots"], drawn.size)


def _summary(whole: pd.Series) -> list[str]:
    draws = counted(whole["draws"], "draw")
    if not whole["variance"] > 0:
        return [f"The gradient is the same in all {draws}."]
    scale, low, high = (
        whole["noise_scale"],
        whole.get("noise_scale_low"),
        whole.get("noise_scale_high", np.nan),
    )
    if low is None:
        found = f"is about {_rounded(scale)}" if scale > 0 else f"is not resolved with {draws}"
        found += " (--by model gives its interval)"
    elif high > 0:
        found = f"is {_rounded(scale)}, with a 95% interval of {_rounded(low)} to {_rounded(high)}"
    else:
        bound = f"at least {_rounded(low)}; " if low > 0 else ""
        found = f"is {bound}not resolved with {draws}"
    return [
        f"Whole model: the mean gradient has norm {whole['mean_norm']:.3g}, and one draw has a "
        f"signal-to-noise ratio of {whole['snr']:.3g}.",
        f"The noise scale {found}. It is the batch size at which noise equals signal: larger "
        "batches gain little, as a guide at this checkpoint.",
    ]


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
