"""`quantize`: how few bits can gradients be sent in?"""

import math
from collections import defaultdict
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch

from gradcli.analyses.draws import SCOPES, Draws
from gradcli.analyses.grouping import ratio
from gradcli.analyses.levels import FINE_EDGES, SCHEMES, Magnitudes
from gradcli.analyses.preconditioning import analyse_gradients
from gradcli.analyses.sweep import swept
from gradcli.arguments import listed, require_choice, require_count
from gradcli.engine.engine import Engine
from gradcli.engine.gradients import Gradients
from gradcli.engine.moments import Moments
from gradcli.errors import InputError, counted
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result
from gradcli.vectors import Norm

_SCALE_BITS = 32
_MOST_BITS = 16
_LEVELS_SHOWN = 8


class _Setting(NamedTuple):
    scheme: str
    bits: int
    bucket_size: int

    @property
    def scaling(self) -> tuple[int, Norm]:
        """Settings that agree in this round the same magnitudes."""
        return self.bucket_size, SCHEMES[self.scheme].norm


@swept
def quantize(
    problem: Problem,
    by: str = "setting",
    *,
    bits: int | Sequence[int] = (2, 3, 4, 8),
    bucket_size: int | Sequence[int] = 1024,
    scheme: str | Sequence[str] | None = None,
    scope: str = "param",
    draws: int = 10,
    draw_size: int = 32,
    max_inflation: float = 1.1,
    **options: Unpack[Options],
) -> Result:
    """The exact variance that unbiased rounding adds to a draw, for each scheme, width and size.

    Levels are fitted on the first half of the draws, and every scheme is scored on the second.

    Args:
        problem: What to analyse.
        by: A row per `setting`, or per `level` of each setting.
        bits: Bits per coordinate, the sign included.
        bucket_size: The number of consecutive coordinates that share a scale.
        scheme: Among `qsgd`, `qsgd-max`, `nuqsgd`, `terngrad`, `amq` and `alq`; by default all.
        scope: Cut each `param` by itself, or the whole flattened `model`.
        draws: Use at most this many draws, from a seeded shuffle.
        draw_size: A draw is the mean gradient of this many samples.
        max_inflation: The summary names the cheapest setting whose `inflation` is within this.
        **options: Overrides of the problem's settings.
    """
    require_choice("by", by, ("setting", "level"))
    require_choice("scope", scope, SCOPES)
    require_count("draws", draws, 2)
    require_count("draw_size", draw_size)
    if not (isinstance(max_inflation, Real) and max_inflation >= 1):
        raise InputError(f"max_inflation: got {max_inflation!r}. Give 1 or more, such as 1.1.")
    settings = _settings(list(SCHEMES) if scheme is None else scheme, bits, bucket_size)

    def body(engine: Engine) -> Result:
        drawn = Draws(engine, draw_size, draws)
        levels, added, square, noise = _measured(engine, drawn, scope, settings)
        lengths = drawn.lengths(scope).values()
        scales = [sum(math.ceil(n / each.bucket_size) for n in lengths) for each in settings]
        table = pd.DataFrame(settings)
        table["relative_variance"] = ratio(added, np.array(square))
        table["inflation"] = 1 + ratio(added, np.array(noise))
        table["bits_per_coordinate"] = table["bits"] + _SCALE_BITS * np.array(scales) / sum(lengths)
        summary = _summary(table, levels, max_inflation, drawn)
        if by == "level":
            table = pd.DataFrame(settings).loc[np.repeat(table.index, list(map(len, levels)))]
            table["index"] = np.concatenate([np.arange(len(each)) for each in levels])
            table["level"] = np.concatenate(levels)
        return Result(table.reset_index(drop=True), "", summary, drawn.notes)

    return analyse_gradients(problem, options, body, draw_size == 1, minibatches=draw_size > 1)


def _settings(schemes: Any, bits: Any, sizes: Any) -> list[_Setting]:
    schemes, bits = listed("scheme", schemes), listed("bits", bits)
    sizes = listed("bucket_size", sizes)
    for scheme in schemes:
        require_choice("scheme", scheme, tuple(SCHEMES))
    for size in sizes:
        require_count("bucket_size", size)
    for width in bits:
        require_count("bits", width, 2)
        if width > _MOST_BITS:
            raise InputError(f"bits: got {width}. Give at most {_MOST_BITS}.")
    settings = (
        _Setting(scheme, SCHEMES[scheme].only_bits or int(width), int(size))
        for scheme in schemes
        for width in bits
        for size in sizes
    )
    return list(dict.fromkeys(settings))


def _measured(
    engine: Engine, drawn: Draws, scope: str, settings: list[_Setting]
) -> tuple[list[np.ndarray], np.ndarray, float, float]:
    """Each setting's levels and mean V per scored draw, those draws' mean ‖g‖², and Σvⱼ."""
    device, half = engine.session.device, drawn.count // 2
    engine.reserve(Moments.BYTES + 8, "The variance of the draws")
    moments = Moments(engine)

    def histograms(stage: str, part: slice, edges: dict[Any, np.ndarray]) -> dict[Any, Magnitudes]:
        seen = {
            (size, norm): Magnitudes(e, size, norm, device) for (size, norm), e in edges.items()
        }

        def add(gradients: Gradients) -> None:
            moments.add(gradients.pieces, len(gradients))
            for _, _, values in drawn.vectors(gradients, scope) if seen else ():
                for histogram in seen.values():
                    histogram.add(values)

        drawn.fold(stage, {"moments": moments, "histograms": seen}, add, part)
        if not all(np.isfinite(histogram.sums()).all() for histogram in seen.values()):
            drawn.stop_on_nonfinite()
        return seen

    fine = {each.scaling: FINE_EDGES for each in settings if SCHEMES[each.scheme].fit}
    seen = histograms("fitting", slice(half), fine)
    for histogram in seen.values():
        histogram.allow_for_larger()
    levels = [SCHEMES[each.scheme].levels(each.bits, seen.get(each.scaling)) for each in settings]
    # With every setting's levels among its edges, one histogram scores them all exactly.
    edges: dict[Any, np.ndarray] = defaultdict(lambda: np.empty(0))
    for each, own in zip(settings, levels):
        edges[each.scaling] = np.union1d(edges[each.scaling], own)
    seen = histograms("scoring", slice(half, None), edges)
    noise = float(torch.stack([moments.pop(name)[1].sum() for name in engine.sizes]).sum())
    if not math.isfinite(noise):
        drawn.stop_on_nonfinite()
    added = np.array([seen[each.scaling].variance(own) for each, own in zip(settings, levels)])
    scored = drawn.count - half
    return levels, added / scored, seen[settings[0].scaling].squares() / scored, noise


def _summary(
    table: pd.DataFrame, levels: list[np.ndarray], limit: float, drawn: Draws
) -> list[str]:
    if table["inflation"].isna().all():
        return [
            f"The gradient is the same in all {counted(drawn.count, 'draw')}, so there is no "
            "minibatch noise to measure against. Choose by relative_variance."
        ]
    within = table[table["inflation"] <= limit].sort_values(["bits_per_coordinate", "inflation"])
    number = (within if len(within) else table.sort_values("inflation")).index[0]
    best, own = table.loc[number], levels[number]
    setting = f"{best['scheme']} at {best['bits']} bits in buckets of {best['bucket_size']:,}"
    inflation = f"{best['inflation']:.3f} times the noise of a batch of {drawn.size}"
    if within.empty:
        return [
            f"No setting stays within an inflation of {limit:g}. The nearest is {setting}, with "
            f"{inflation}. Try more --bits or a smaller --bucket-size."
        ]
    cost = best["bits_per_coordinate"]
    sentences = [
        f"The cheapest setting within an inflation of {limit:g} is {setting}: {cost:.3g} bits a "
        f"coordinate, {cost / 32:.0%} of float32's, for {inflation}."
    ]
    if SCHEMES[best["scheme"]].fit is not None:
        shown = ", ".join(f"{level:.3g}" for level in own[:_LEVELS_SHOWN])
        more = len(own) > _LEVELS_SHOWN
        sentences.append("--by level lists its levels." if more else f"Its levels are {shown}.")
    return sentences
