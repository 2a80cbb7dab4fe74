"""Signal and noise of groups of coordinates, from their means m and variances v over K draws."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from gradcli.analyses.grouping import ratio
from gradcli.engine.chunks import step_for

SUMS = ("numel", "signal", "noise", "live", "share", "log_share")
"""What is summed over a group: 1, m², v, whether it is live, its noise share r, and ln r."""

_LEAST_SHARE = 1e-6


def _terms(mean: Tensor, variance: Tensor, draws: int) -> Iterator[Tensor]:
    """The summands of `SUMS` after the first. Each lasts until the next is asked for."""
    signal = mean.square()
    yield signal
    yield variance
    # r = v(K−1) / (Kq), in which the mean square is q = m² + v(K−1)/K. It is 0/0 where q = 0.
    share = torch.div(variance, signal.mul_(draws / (draws - 1)).add_(variance), out=signal)
    yield share == share
    logs = share.clamp(min=_LEAST_SHARE).log_().nan_to_num_(0)
    yield share.nan_to_num_(0)
    yield logs


def bucket_sums(mean: Tensor, variance: Tensor, draws: int, size: int) -> np.ndarray:
    """`SUMS` for each run of `size` consecutive coordinates, as (runs, sums)."""
    size = min(size, len(mean))
    step = size * step_for(4 * size, mean.device, cached=True)
    runs = []
    for m, v in zip(mean.split(step), variance.split(step)):
        m, v = (F.pad(t, (0, -len(t) % size)) if len(t) % size else t for t in (m, v))
        terms = _terms(m, v, draws)
        runs.append(torch.stack([t.view(-1, size).sum(1).double() for t in terms], 1))
    sums = torch.cat(runs).cpu().numpy()
    numel = np.minimum(size, len(mean) - size * np.arange(len(sums)))
    return np.column_stack([numel, sums])


def noise_table(sums: np.ndarray, draws: int, draw_size: int) -> pd.DataFrame:
    """The columns of `variance`, given a row of `SUMS` for each group."""
    numel, signal, noise, live, share, log_share = sums.T
    return pd.DataFrame(
        {
            "numel": numel.astype(np.int64),
            "draws": draws,
            "draw_size": draw_size,
            "mean_norm": np.sqrt(signal),
            "variance": noise / numel,
            "snr": ratio(signal, noise),
            "log_snr": ratio(0 - log_share, live),
            "normalized_variance": ratio(share, live),
            "noise_scale": ratio(draw_size * noise, signal - noise / draws),
            "zero_fraction": 1 - live / numel,
        }
    )


class Decades:
    """Counts coordinates by the decade of m²/v."""

    _REACH = 700  # beyond the exponent of any finite quotient of two float64 numbers

    def __init__(self, device: torch.device) -> None:
        # Bins: m = 0, the decades, v = 0, and both zero.
        self._sums = torch.zeros(2 * self._REACH + 2, 3, dtype=torch.float64, device=device)

    def add(self, mean: Tensor, variance: Tensor) -> None:
        step = step_for(4, mean.device, cached=True)
        for m, v in zip(mean.split(step), variance.split(step)):
            signal, reach = m.square(), self._REACH
            decade = (signal / v).log10_().floor_().nan_to_num_(reach + 1, reach, -reach)
            terms = torch.stack([torch.ones_like(m), signal, v], 1)
            self._sums.index_add_(0, decade.long() + reach, terms)

    def table(self) -> pd.DataFrame:
        sums = self._sums.cpu().numpy()
        (bins,) = sums[:, 0].nonzero()
        decades = np.where(bins > 2 * self._REACH, np.nan, bins - self._REACH)
        shares = ratio(sums[bins], sums.sum(0))
        with np.errstate(over="ignore", under="ignore"):
            low, high = 10.0**decades, 10.0 ** (decades + 1)
        return pd.DataFrame(
            {
                "snr_low": low,
                "snr_high": high,
                "numel": sums[bins, 0].astype(np.int64),
                "fraction": shares[:, 0],
                "signal_fraction": shares[:, 1],
                "noise_fraction": shares[:, 2],
            }
        )


def noise_scale_interval(
    squares: np.ndarray, dots: np.ndarray, draw_size: int
) -> tuple[float, float]:
    """A 95% interval for the noise scale, from sₖ = ‖gₖ‖² and dₖ = K gₖ·m; NaN where unbounded.

    The jackknife is of the reciprocal, signal over noise, whose denominator is far from zero.
    """

    def reciprocal(s: np.ndarray, t: np.ndarray, count: int) -> np.ndarray:
        return ratio((t - s) / (count * (count - 1)), draw_size * (s - t / count) / (count - 1))

    count, s, t = len(squares), squares.sum(), dots.sum()
    if count < 3:
        return np.nan, np.nan
    left_out = reciprocal(s - squares, t - 2 * dots + squares, count - 1)
    error = np.sqrt((count - 1) * left_out.var())
    low, high = ratio(np.ones(2), reciprocal(s, t, count) + 1.96 * error * np.array([1, -1]))
    return float(low), float(high)
