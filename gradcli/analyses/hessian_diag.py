"""`hessian-diag`: how curved is the loss along each weight?"""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
import pandas as pd
import torch

from gradcli.analyses.grouping import grouped
from gradcli.analyses.running import analyse
from gradcli.analyses.saving import Destination, TensorFile, saving
from gradcli.analyses.screening import finite_positions, stop_on_nonfinite
from gradcli.analyses.sweep import swept
from gradcli.arguments import require_choice, require_count, require_fraction
from gradcli.curvature.diagonal import Curvature, Diagonal, empirical_fisher
from gradcli.curvature.sessions import InputSession, SmoothSession
from gradcli.engine.engine import Engine
from gradcli.errors import counted, listing
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result

_TOLERANCE = 0.1


@swept
def hessian_diag(
    problem: Problem,
    kind: str = "hessian",
    *,
    method: str = "auto",
    probes: int | None = None,
    tolerance: float | None = None,
    wrt: str = "params",
    by: str = "param",
    save: Destination = None,
    **options: Unpack[Options],
) -> Result:
    """The diagonal of the mean loss's Hessian, Gauss-Newton matrix or empirical Fisher.

    Args:
        problem: What to analyse.
        kind: `hessian`, `ggn` or `empirical-fisher`.
        method: `exact`; `estimate`; or `auto`, which is exact for each parameter that affords it.
        probes: The number of probes for an estimate; with `tolerance`, the most.
        tolerance: Stop at this relative standard error of each parameter's diagonal. It is 0.1
            unless `probes` is given.
        wrt: `params`, or `input` for the mean over samples of each one's diagonal in its inputs.
        by: `param`, `layer` or `model`.
        save: A `.safetensors` or `.npy` file for the diagonal itself.
        **options: Overrides of the problem's settings.
    """
    require_choice("kind", kind, ("hessian", "ggn", "empirical-fisher"))
    require_choice("method", method, ("auto", "exact", "estimate"))
    require_choice("wrt", wrt, ("params", "input"))
    require_choice("by", by, ("param", "layer", "model"))
    if probes is not None:
        require_count("probes", probes)
    if tolerance is not None:
        require_fraction("tolerance", tolerance)
    tolerance = tolerance or (None if probes else _TOLERANCE)
    fisher = kind == "empirical-fisher"

    def body(engine: Engine) -> Result:
        session = engine.session
        with saving(session, save) as file:
            engine.reserve(16 if fisher else 40, "The diagonal")
            positions, notes = finite_positions(engine)
            if fisher:
                table = _by_parameter(empirical_fisher(engine, positions), file)
                covariance = np.zeros((len(table), len(table)))
            else:
                curvature = Curvature(engine, positions, kind, method)
                table = _by_parameter(curvature.diagonals(probes, tolerance), file)
                if curvature.broken:
                    stop_on_nonfinite(engine, positions, "The curvature is")
                covariance = curvature.trace_covariance(table["probes"].to_numpy())
                notes += curvature.guard.notes() if curvature.guard else []
            if not np.isfinite(table["trace"]).all():
                stop_on_nonfinite(engine, positions, "The curvature is")
        rough = table["name"][table["relative_stderr"] > (tolerance or np.inf)].tolist()
        if rough:
            notes.append(
                f"After {table['probes'].max()} probes, the standard error of single entries is "
                f"over {tolerance:.0%} for {counted(len(rough), 'parameter')}: "
                f"{listing(rough, 3)}. Their min, max and negative_fraction are partly noise; "
                "--probes raises the limit."
            )
        rows = _grouped(table, covariance, "param" if wrt == "input" and by == "layer" else by)
        return Result(rows, summary=_summary(table, covariance), notes=notes, rank_by="trace")

    session_type = InputSession if wrt == "input" else SmoothSession
    return analyse(problem, options, body, per_sample=fisher, session_type=session_type)


def _by_parameter(
    diagonals: Iterable[tuple[str, Diagonal]], file: TensorFile | None
) -> pd.DataFrame:
    rows = []
    for name, diagonal in diagonals:
        values = diagonal.values
        figures = values.sum(), *values.aminmax(), (values < 0).sum(), values.norm()
        rows.append([name, len(values), *torch.stack(figures).tolist(), *diagonal[1:]])
        if file is not None:
            file.write(name, [0], values)
    return pd.DataFrame(
        rows,
        columns=[
            "name",
            "numel",
            "trace",
            "min",
            "max",
            "negatives",
            "norm",
            *Diagonal._fields[1:],
        ],
    )


def _grouped(table: pd.DataFrame, covariance: np.ndarray, by: str) -> pd.DataFrame:
    names, numbers = grouped(table["name"], by)
    groups = table.groupby(numbers)
    members = [numbers == number for number in range(len(names))]
    numel, probes = groups["numel"].sum(), groups["probes"].max()
    columns = {
        "name": names,
        "numel": numel,
        "trace": groups["trace"].sum(),
        "trace_stderr": [np.sqrt(abs(covariance[np.ix_(m, m)].sum())) for m in members],
        "min": groups["min"].min(),
        "max": groups["max"].max(),
        "negative_fraction": groups["negatives"].sum() / numel,
        "method": probes.map(lambda count: "estimate" if count else "exact"),
        "probes": probes,
        "relative_stderr": groups["relative_stderr"].max(),
    }
    return pd.DataFrame(columns)


def _summary(table: pd.DataFrame, covariance: np.ndarray) -> list[str]:
    whole = _grouped(table, covariance, "model").iloc[0]
    error = f" ± {whole['trace_stderr']:.2g}" if whole["trace_stderr"] > 0 else ""
    if not table["norm"].any():
        return [
            "The diagonal is zero. A loss that is linear in the outputs, as nll is, has no GGN."
        ]
    sharpest = table.iloc[int(np.argmax(table["trace"].abs() / table["numel"]))]
    exact = int((table["probes"] == 0).sum())
    return [
        f"The trace is {whole['trace']:.4g}{error}, and {whole['negative_fraction']:.1%} of the "
        f"entries are negative. The diagonal is exact for {exact} of "
        f"{counted(len(table), 'tensor')}.",
        f"The loss is most curved along {sharpest['name']}, at "
        f"{sharpest['trace'] / sharpest['numel']:.3g} per entry.",
    ]
