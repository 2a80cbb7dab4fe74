"""`buckets`: how is the gradient spread inside fixed-size buckets?"""

import math
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gradcli.analyses.draws import SCOPES, Draws
from gradcli.analyses.grouping import ratio
from gradcli.analyses.preconditioning import analyse_gradients
from gradcli.analyses.sweep import swept
from gradcli.arguments import require_choice, require_count
from gradcli.engine.chunks import step_for
from gradcli.engine.engine import Engine
from gradcli.engine.gradients import Gradients
from gradcli.engine.memory import require_rows
from gradcli.engine.tally import Tally
from gradcli.errors import InputError, counted
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result
from gradcli.vectors import cut, scaled

_FIGURES = ("size", "norm", "mean", "sigma", "max_abs", "kurtosis")
# The summary's bits keep the added variance under this share of the gradient's square.
_ADDED_SHARE = 0.1


@swept
def buckets(
    problem: Problem,
    by: str = "bucket",
    *,
    bucket_size: int = 1024,
    scope: str = "param",
    draws: int = 10,
    draw_size: int = 32,
    drop_short: bool = False,
    top: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """The norm of each bucket v of each draw, and the mean, sigma and shape of v/‖v‖₂.

    Args:
        problem: What to analyse.
        by: A row per draw and `bucket`, or one row of pooled figures for the `model`.
        bucket_size: The number of consecutive coordinates in a bucket.
        scope: Cut each `param` by itself, or the whole flattened `model`.
        draws: Use at most this many draws, from a seeded shuffle.
        draw_size: A draw is the mean gradient of this many samples.
        drop_short: Leave out last buckets that are short.
        top: Keep the rows with the largest norms. The pooled figures still cover all.
        **options: Overrides of the problem's settings.
    """
    require_choice("by", by, ("bucket", "model"))
    require_choice("scope", scope, SCOPES)
    for name, count in {"bucket_size": bucket_size, "draws": draws, "draw_size": draw_size}.items():
        require_count(name, count)
    if top is not None:
        require_count("top", top)

    def body(engine: Engine) -> Result:
        drawn = Draws(engine, draw_size, draws, least=1)
        longest = max(drawn.lengths(scope).values())
        if drop_short and longest < bucket_size:
            raise InputError(
                f"--drop-short leaves no bucket of {bucket_size:,}: the longest vector has "
                f"{counted(longest, 'coordinate')}. Use a smaller --bucket-size."
            )
        pool, rows = _Pool(), _Rows(drawn, scope, top)
        if by == "bucket" and top is None:
            each = sum(math.ceil(length / bucket_size) for length in drawn.lengths(scope).values())
            require_rows(drawn.count * each, 36, "Use --top, --by model or a larger --bucket-size.")

        def add(gradients: Gradients) -> None:
            for name, positions, values in drawn.vectors(gradients, scope):
                figures = bucket_figures(values, bucket_size)
                if not np.isfinite(figures[1]).all():
                    drawn.stop_on_nonfinite()
                if drop_short:
                    figures = figures[..., : values.shape[1] // bucket_size]
                pool.add(figures)
                if by == "bucket":
                    rows.add(name, positions, figures)

        drawn.fold("buckets", {"pool": pool, "rows": rows}, add)
        pooled = {"name": "model", "draws": drawn.count, "draw_size": draw_size, **pool.figures()}
        table = rows.table() if by == "bucket" else pd.DataFrame([pooled])
        rank_by = "norm" if by == "bucket" and top is None else None
        return Result(table, "", _summary(pool, drawn.count), drawn.notes, rank_by)

    return analyse_gradients(problem, options, body, draw_size == 1, minibatches=draw_size > 1)


def bucket_figures(vectors: Tensor, size: int) -> np.ndarray:
    """From (draws, length), the size, norm, mean, sigma, max_abs and kurtosis: (6, draws, buckets).

    Each block is reduced while it is in the cache, and about its own means so that nothing cancels.
    """
    most = step_for(2 * size * len(vectors), vectors.device, cached=True)
    blocks = []
    for block in cut(vectors, size, most):
        values, largest = scaled(block, "max")
        mean = values.mean(-1)
        second = values.sub_(mean[..., None]).square_().sum(-1)
        fourth = values.square_().sum(-1)
        blocks.append(torch.stack([largest, mean, second, fourth]))
    largest, mean, second, fourth = torch.cat(blocks, -1).double()
    starts = size * torch.arange(mean.shape[1], dtype=torch.float64, device=vectors.device)
    count = (vectors.shape[1] - starts).clamp(max=size).expand_as(mean)
    length = (second + count * mean.square()).sqrt()  # ‖v‖₂ over the largest magnitude
    figures = (
        count,
        largest * length,
        mean / length,
        (second / (count - 1)).sqrt() / length,
        (1 / length).where(length > 0, torch.nan),
        count * fourth / second.square(),
    )
    return torch.stack(figures).cpu().numpy()


class _Pool(Tally):
    """The figures of all buckets that are not zero, each weighted by its size."""

    SUMS = ("_buckets", "_zeros", "_sums", "_weights", "_peaks", "_squares")

    def __init__(self) -> None:
        self._buckets = self._zeros = 0
        self._sums, self._weights = np.zeros(4), np.zeros(4)
        self._peaks = self._squares = 0.0

    def add(self, figures: np.ndarray) -> None:
        live = figures[1] > 0
        self._buckets += live.size
        self._zeros += live.size - int(live.sum())
        size, norm, mean, sigma, max_abs, kurtosis = figures[:, live]
        self._peaks += (size * (norm * max_abs) ** 2).sum()
        self._squares += (norm**2).sum()
        terms = size * mean, (size - 1) * sigma**2, size * max_abs, size * kurtosis
        self._sums += np.nansum(terms, 1)
        self._weights += [*[size.sum()] * 3, size[~np.isnan(kurtosis)].sum()]

    def crest(self) -> float:
        """The buckets' largest magnitudes over the entries' own, both as root mean squares."""
        return math.sqrt(self._peaks / self._squares)

    def figures(self) -> dict[str, Any]:
        mean, square, max_abs, kurtosis = ratio(self._sums, self._weights)
        return {
            "buckets": self._buckets,
            "zero_buckets": self._zeros,
            "mean": mean,
            "sigma": np.sqrt(square),
            "max_abs": max_abs,
            "kurtosis": kurtosis,
        }


class _Rows(Tally):
    """The table, filled in as draws arrive in any order. Under `top` it stays that short."""

    SUMS = ("_blocks",)

    def __init__(self, drawn: Draws, scope: str, top: int | None) -> None:
        self._single, self._top = drawn.size == 1, top
        self._names = {name: number for number, name in enumerate(drawn.lengths(scope))}
        self._firsts = np.sort(drawn.positions) if self._single else drawn.positions[:: drawn.size]
        self._numbers = {position: n for n, position in enumerate(self._firsts.tolist())}
        self._blocks: list[np.ndarray] = []

    def add(self, name: str, positions: list[int], figures: np.ndarray) -> None:
        draws = [self._numbers[position] for position in positions]
        keys = np.meshgrid(draws, self._names[name], np.arange(figures.shape[2]), indexing="ij")
        self._blocks.append(np.vstack([*(key.ravel() for key in keys), figures.reshape(6, -1)]))
        if self._top is not None and sum(block.shape[1] for block in self._blocks) > 2 * self._top:
            self._blocks = [self._ordered()]

    def _ordered(self) -> np.ndarray:
        rows = np.hstack(self._blocks)
        draw, name, bucket, _, norm = rows[:5]
        keys = (bucket, name, draw) if self._top is None else (bucket, name, draw, -norm)
        return rows[:, np.lexsort(keys)[: self._top]]

    def table(self) -> pd.DataFrame:
        rows = self._ordered()
        draw, name, bucket, size = rows[:4].astype(np.int64)
        return pd.DataFrame(
            {
                "draw": draw,
                **({"sample": self._firsts[draw]} if self._single else {}),
                "name": pd.Index(list(self._names))[name],
                "bucket": bucket,
                **dict(zip(_FIGURES, (size, *rows[4:]))),
            }
        )


def _summary(pool: _Pool, draws: int) -> list[str]:
    pooled = pool.figures()
    total, zeros, kurtosis = pooled["buckets"], pooled["zero_buckets"], pooled["kurtosis"]
    of = f"{counted(total, 'bucket')} from {counted(draws, 'draw')}"
    if zeros == total:
        return [f"The gradient is zero in all {of}: there is nothing to quantize."]
    left_out = f", less {zeros:,} at zero" if zeros else ""
    shape = "" if np.isnan(kurtosis) else f", kurtosis {kurtosis:.3g} (3 for a normal distribution)"
    # Rounding to steps of c/s adds at most (c/s)²/4 to each entry's variance.
    steps = pool.crest() / math.sqrt(4 * _ADDED_SHARE)
    bits = 1 + math.ceil(math.log2(steps + 1))
    return [
        f"Pooled over {of}{left_out}: mean {pooled['mean']:.3g}, "
        f"sigma {pooled['sigma']:.3g}{shape}.",
        f"A bucket's largest entry is {pool.crest():.3g} times its typical one, so with {bits} "
        f"bits, evenly spaced levels (qsgd-max) add at most {_ADDED_SHARE:.0%} of the gradient's "
        "square as variance. quantize looks for cheaper settings.",
    ]
