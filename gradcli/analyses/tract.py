"""`tract`: would TrAct help the first layer?"""

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gradcli.analyses.grouping import ratio
from gradcli.analyses.preconditioning import (
    first_layer,
    layer_named,
    own_name,
    stated_lambdas,
    weights_of,
    whole_moments,
)
from gradcli.analyses.running import analyse
from gradcli.analyses.saving import Destination, saving
from gradcli.analyses.screening import finite_positions, nonfinite_note
from gradcli.analyses.sweep import swept
from gradcli.analyses.trial import Trial
from gradcli.arguments import listed, require_choice, require_count
from gradcli.engine.engine import Engine
from gradcli.errors import InputError
from gradcli.layers.rows import Layer
from gradcli.layers.tract import DEFAULT_LAMBDA, checked_lambda
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result

# Under this share of the largest, an eigenvalue cannot be told from zero.
_SINGULAR = 1e-12
# Above this cosine TrAct does little but rescale the gradient.
_ALIGNED = 0.98
# A smaller speed-up is within what another seed or a finer sweep changes.
_WORTHWHILE = 1.2


@swept
def tract(
    problem: Problem,
    by: str = "lambda",
    *,
    layer: str | Sequence[str] | None = None,
    lam: float | Sequence[float] | None = None,
    trial: bool = False,
    trial_steps: int = 200,
    save: Destination = None,
    **options: Unpack[Options],
) -> Result:
    """The conditioning of a layer's inputs, and what TrAct does to its mean weight gradient.

    Args:
        problem: What to analyse.
        by: A row per layer and `lambda`, or per `eigenvalue` of each layer's C = XᵀX/b.
        layer: By default those of the problem's `tract` section and the model's `TrAct` layers,
            or else the first Linear or convolution that the model calls.
        lam: The values of λ to compare; by default those layers' own, or else 0.1.
        trial: Also train briefly with and without TrAct, and compare the steps to the same loss.
        trial_steps: The length of each of the trial's runs.
        save: A `.safetensors` or `.npy` file for the whole gradient under TrAct, for one λ.
        **options: Overrides of the problem's settings.
    """
    require_choice("by", by, ("lambda", "eigenvalue"))
    require_count("trial_steps", trial_steps)
    given = None if lam is None else [checked_lambda(x, "lambda") for x in listed("lambda", lam)]
    wanted = None if layer is None else listed("layer", layer)

    def body(engine: Engine) -> Result:
        session, stated = engine.session, stated_lambdas(engine, problem)
        names = [own_name(engine, str(name)) for name in wanted] if wanted else list(stated)
        layers = {name: _trainable(engine, name) for name in names or [first_layer(engine)]}
        lambdas = list(dict.fromkeys(given or (stated.get(n, DEFAULT_LAMBDA) for n in layers)))
        if save is not None and len(lambdas) > 1:
            raise InputError("--save: a file holds one gradient. Give one --lambda.")
        engine.reserve(32, "The gradients with and without TrAct")
        with saving(session, save) as file:
            weights = {name: weights_of(engine, layer) for name, layer in layers.items()}
            plain = _mean_gradient(engine, "plain gradient")
            with engine.tract.holding(layers):
                moments = whole_moments(engine, layers)
                spectra = {name: _spectrum(moments[name]) for name in layers}
                racing, rows = Trial(engine, trial_steps) if trial else None, []
                for value in lambdas:
                    engine.tract.lambdas = dict.fromkeys(layers, value)
                    engine.tract.apply(moments)
                    new = _mean_gradient(engine, f"lambda {value:g}")
                    raced = racing.race() if racing else {}
                    for name in layers:
                        turned = _compared(new, plain, weights[name])
                        rows.append(_row(name, value, spectra[name], turned | raced))
            if file is not None:
                for name, grad in new.items():
                    file.write(name, [0], grad)
        table = pd.DataFrame(sorted(rows, key=lambda row: list(layers).index(row["layer"])))
        summary = [_conditioning(name, spectra[name]) for name in layers]
        summary += _verdict(table) if trial else _advice(table)
        notes = finite_positions(engine)[1]
        if by == "eigenvalue":
            return Result(_eigenvalues(spectra), "", summary, notes)
        return Result(table, "", summary, notes, rank_by="speedup" if trial else "cosine")

    return analyse(problem, options, body, per_sample=False)


def _trainable(engine: Engine, name: str) -> Layer:
    layer = layer_named(engine, name)
    if not weights_of(engine, layer):
        raise InputError(
            f"tract: the weight of {name} is frozen or left out by params. "
            "Name another layer with --layer."
        )
    return layer


def _mean_gradient(engine: Engine, stage: str) -> dict[str, Tensor]:
    positions, _ = engine.usable()
    total = engine.total(stage, positions)
    nonfinite_note(engine, total.nonfinite)
    return {name: part / total.count for name, part in total.sums.items()}


def _spectrum(moment: Tensor) -> np.ndarray:
    """Each group's eigenvalues, largest first."""
    values = torch.linalg.eigvalsh(moment).flip(-1).cpu().numpy()
    return np.where(values < _SINGULAR * values.max(), 0, values)


def _compared(new: dict[str, Tensor], old: dict[str, Tensor], names: list[str]) -> dict[str, Any]:
    products = np.zeros((2, 2))
    for name in old.keys() & names:
        pair = torch.stack([new[name].double(), old[name].double()])
        products += (pair @ pair.T).cpu().numpy()
    after, before = np.sqrt(products.diagonal())
    return {
        "cosine": float(ratio(products[0, 1], after * before).clip(-1, 1)),
        "norm_ratio": float(ratio(after, before)),
    }


def _row(name: str, lam: float, spectrum: np.ndarray, figures: dict[str, Any]) -> dict[str, Any]:
    evened = spectrum / (spectrum + lam)
    return {
        "layer": name,
        "lambda": lam,
        "condition_before": float(ratio(spectrum.max(), spectrum.min())),
        "condition_after": float(ratio(evened.max(), evened.min())),
        **figures,
        "directions": spectrum.size,
        "rank": int(np.count_nonzero(spectrum)),
        "evened": int((spectrum > lam).sum()),
    }


def _eigenvalues(spectra: dict[str, np.ndarray]) -> pd.DataFrame:
    rows = [
        (name, group, index, value)
        for name, spectrum in spectra.items()
        for (group, index), value in np.ndenumerate(spectrum)
    ]
    return pd.DataFrame(rows, columns=["layer", "group", "index", "eigenvalue"])


def _conditioning(name: str, spectrum: np.ndarray) -> str:
    live = spectrum[spectrum > 0]
    if not live.size:
        return f"The inputs of {name} are all zero."
    return (
        f"The inputs of {name} span {live.size:,} of {spectrum.size:,} directions, with "
        f"eigenvalues from {live.min():.3g} to {live.max():.3g}."
    )


def _advice(table: pd.DataFrame) -> list[str]:
    if table["cosine"].isna().all():
        return ["The mean weight gradient is zero, so TrAct has nothing to change."]
    row = table.sort_values("cosine").iloc[0]
    where = f"at lambda {row['lambda']:g}, the gradient of {row['layer']}"
    if row["cosine"] > _ALIGNED:
        return [
            f"TrAct would do little that a learning rate cannot: {where} keeps a cosine of "
            f"{row['cosine']:.3f} and is scaled by {row['norm_ratio']:.3g}."
        ]
    return [
        f"TrAct is worth a try: {where} turns to a cosine of {row['cosine']:.2f}. "
        "--trial measures whether training gains."
    ]


def _verdict(table: pd.DataFrame) -> list[str]:
    if table["speedup"].isna().all():
        return [
            "The trial decides nothing: with or without TrAct, no learning rate lowered the loss. "
            "Start from an earlier checkpoint."
        ]
    row = table.sort_values("speedup", ascending=False, kind="stable").iloc[0]
    same = row["speedup_same_lr"]
    shared = "it did not get there" if math.isnan(same) else f"the speed-up was {same:.2g}"
    helps = row["speedup"] >= _WORTHWHILE
    return [
        f"SGD reached a loss of {row['trial_loss']:.3g} in {row['steps_plain']:.0f} steps at a "
        f"rate of {row['lr_plain']:.2g}, and with TrAct in {row['steps_tract']:.0f} at "
        f"{row['lr_tract']:.2g}. At the first of these rates {shared}.",
        f"Use TrAct with lambda {row['lambda']:g}: it was {row['speedup']:.2g} times as fast."
        if helps
        else f"TrAct gave no clear gain here: at best {row['speedup']:.2g} times as fast.",
    ]
