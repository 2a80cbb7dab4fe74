"""The first-order tables of a survey, from two passes over the data instead of seven."""

from dataclasses import dataclass
from typing import cast

import pandas as pd

from gradcli.analyses.draws import Draws
from gradcli.analyses.findings.diagnosis import diagnosed
from gradcli.analyses.findings.evidence import Evidence, Seen, Signal
from gradcli.analyses.grads import described, figures_of
from gradcli.analyses.preconditioning import analyse_gradients
from gradcli.analyses.sample_grads import SampleRows
from gradcli.analyses.variance import Views, empty_moments
from gradcli.engine.engine import Engine
from gradcli.engine.moments import Moments
from gradcli.engine.session import Run
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result

VIEWS = {"variance": "layer", "snr": "snr", "noise-scale": "model"}
"""The survey's keys for views of `variance`."""


@dataclass(kw_only=True)
class _Several(Result):
    parts: dict[str, Result]


def shared_results(problem: Problem, options: Options) -> dict[str, Result]:
    """By the survey's keys. Those that the shared passes cannot stand in for are left out."""
    whole = cast(_Several, analyse_gradients(problem, options, _body))
    for part in whole.parts.values():
        part.setup, part.notes = whole.setup, [*whole.notes, *part.notes]
    return whole.parts


def _body(engine: Engine) -> _Several:
    session = engine.session
    seen, rows, moments = Seen(session), SampleRows(engine, "sample"), empty_moments(engine)

    def add(run: Run) -> None:
        for gradients in engine.capture.gradients(run):
            squares = gradients.squares()
            rows.add(gradients, squares, None)
            finite, others = gradients.screened(squares)
            if finite:
                moments.add((gradients.take(finite) if others else gradients).pieces, len(finite))
            engine.advance(len(gradients))
        seen.add(run)

    tallies = {"seen": seen, "rows": rows, "moments": moments}
    engine.fold("gradients", session.positions, tallies, add)
    parts = {"sample-grads": rows.result(None)}
    # Each analysis has its own way with samples that are not finite, unless all leave them out
    # and the others' gradients do not depend on their batches.
    separable = session.settings.skip_nonfinite and not engine.batches.behaviour.in_batch
    if moments.count > 1 and (separable or not rows.nonfinite):
        parts |= _from_moments(engine, moments, Evidence(seen, {}, rows.nonfinite))
    return _Several(pd.DataFrame(), parts=parts)


def _from_moments(engine: Engine, moments: Moments, evidence: Evidence) -> dict[str, Result]:
    session, drawn = engine.session, Draws(engine, 1, None)
    views, figures = Views(engine, drawn, VIEWS.values()), []
    for name, parameter in session.parameters.items():
        mean, var = moments.pop(name)
        views.add(name, mean, var)
        figures.append(figures_of(parameter, mean))
        evidence.signals[name] = Signal.of(mean, session.shapes[name])
    parts = {key: views.result(by) for key, by in VIEWS.items()}
    del views
    losses = evidence.seen.columns["loss"][session.positions.searchsorted(drawn.positions)]
    parts["grads"] = described(engine, figures, losses.mean(), "layer")
    parts["grads"].notes += drawn.notes
    if not engine.tract.lambdas:  # the findings are about the plain gradient
        parts["doctor"] = diagnosed(engine, evidence)
    return parts
