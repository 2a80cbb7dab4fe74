"""Running the checks on one set of weights, and concluding over all that were examined."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gradcli.analyses.findings.anatomy import Layer, layers_of
from gradcli.analyses.findings.evidence import Evidence
from gradcli.analyses.findings.finding import SEVERITIES, Finding
from gradcli.analyses.findings.flow import dead_units, exploding, unreached, vanishing
from gradcli.analyses.findings.inputs import input_scale
from gradcli.analyses.findings.labels import suspect_labels
from gradcli.analyses.findings.nonfinite import nonfinite
from gradcli.analyses.findings.outputs import softmax_twice
from gradcli.analyses.sweep import joined
from gradcli.engine.engine import Engine
from gradcli.engine.session import Group
from gradcli.errors import counted
from gradcli.loading.samples import Samples
from gradcli.result import Result, place_of

_PROBE = 4


@dataclass(kw_only=True)
class Diagnosis(Result):
    """The findings for one set of weights, with what `suspect_labels` needs of each sample."""

    positions: np.ndarray
    losses: np.ndarray
    mistaken: np.ndarray


def diagnosed(engine: Engine, evidence: Evidence) -> Diagnosis:
    """Every check but `suspect_labels`."""
    session, seen = engine.session, evidence.seen
    finite = np.setdiff1d(session.positions, evidence.nonfinite)
    probe = _probe(engine, finite if len(finite) > 1 else session.positions)
    run = session.forward(probe, watched=False)
    layers, findings = layers_of(session, run), list(softmax_twice(session, run))
    del run
    findings += [*nonfinite(engine, evidence), *input_scale(session, seen, probe)]
    if not len(finite):
        notes = ["No sample has a finite gradient, so its flow was not checked."]
    else:
        flow, notes = _flow(engine, evidence, layers, finite)
        findings += flow
    return Diagnosis(
        _table(findings),
        notes=notes,
        positions=session.positions,
        losses=seen.columns["loss"],
        mistaken=seen.columns["mistaken"],
    )


def _probe(engine: Engine, positions: np.ndarray) -> Group:
    """A few samples from all over the data, or as many as the model takes together."""
    behaviour = engine.batches.behaviour
    count = min(_PROBE, len(positions), max(engine.batches.largest, 1 + behaviour.sociable))
    places = np.linspace(0, len(positions) - 1, count).round().astype(int)
    return engine.session.read(positions[places].tolist())


def _flow(
    engine: Engine, evidence: Evidence, layers: list[Layer], finite: np.ndarray
) -> tuple[list[Finding], list[str]]:
    faint, underflows = vanishing(engine, layers, evidence.signals)
    findings = [*unreached(engine, layers), *faint, *exploding(engine, layers, evidence.signals)]
    if not evidence.seen.columns["loss"].any():
        return findings, ["Every sample's loss is zero, so dead units were not looked for."]
    if underflows:
        return findings, []
    dead, notes = dead_units(engine, layers, evidence.signals, finite)
    return dead + findings, notes


def _table(findings: list[Finding]) -> pd.DataFrame:
    table = pd.DataFrame(findings, columns=list(Finding._fields))
    return table.astype(dict.fromkeys(Finding._fields, str) | {"value": float})


def concluded(
    samples: Samples, diagnoses: Mapping[str, Diagnosis], fail_on: str | None = None
) -> Result:
    """`doctor`'s result, from the diagnosis at each checkpoint, or from one with no label."""
    every = list(diagnoses.values())
    whole = diagnoses[""] if "" in diagnoses else joined(diagnoses)
    losses = np.ma.masked_invalid([each.losses for each in every]).mean(0).filled(np.nan)
    mistaken = np.any([each.mistaken for each in every], axis=0)
    suspects = suspect_labels(samples, every[0].positions, losses, mistaken, len(every))
    hints = _table(list(suspects))
    if "" not in diagnoses:
        hints.insert(0, "checkpoint", pd.Series("mean", hints.index, dtype=str))
    table = pd.concat([whole.table, hints]).sort_values(
        "severity", key=lambda names: names.map(SEVERITIES.index), kind="stable", ignore_index=True
    )
    failing = SEVERITIES[: SEVERITIES.index(fail_on) + 1] if fail_on else ()
    result = Result(table, whole.setup, [_verdict(table)], whole.notes, analysis="doctor")
    return replace(result, failed=bool(table["severity"].isin(failing).any()))


def _verdict(table: pd.DataFrame) -> str:
    counts = Counter(table["severity"])
    if not (counts["error"] or counts["warning"]):
        hints = f", and {counted(counts['hint'], 'hint')}" if counts["hint"] else ""
        return f"A clean bill of health: no errors or warnings{hints}."
    found = ", ".join(counted(counts[name], name) for name in SEVERITIES if counts[name])
    first = table.iloc[0]
    return (
        f"Found {found}. Start with {first['check']}: {place_of(first['check'], first['where'])}."
    )
