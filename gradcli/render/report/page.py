"""A report's results as one HTML page that needs no other file, no network and no script."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from gradcli.errors import listing
from gradcli.render.console import printable
from gradcli.render.figures import Panel, drawn, last_checkpoint, panels_of
from gradcli.render.figures.scales import short
from gradcli.render.report.folder import TABLES
from gradcli.render.report.gallery import card, data_address
from gradcli.result import Result, place_of

FINDING_COLUMNS = ["severity", "check", "where", "value", "advice"]

_SECTIONS = {
    "Layers": ("grads",),
    "Samples": ("sample-grads",),
    "Signal and noise": ("variance", "snr", "noise-scale"),
    "Curvature": ("hessian-diag",),
    "Sensitivity": ("jacobian",),
}
_MOST_FINDINGS = 40


@dataclass
class _Section:
    """`setup` is empty unless it differs from the whole report's."""

    title: str
    tables: Sequence[str]
    panels: list[Panel]
    summary: str = ""
    setup: str = ""
    notes: list[str] = field(default_factory=list)


def page(
    model: str,
    results: Mapping[str, Result],
    failures: Mapping[str, str],
    galleries: Mapping[str, pd.DataFrame],
    previews: Mapping[int, Any],
    record: str,
) -> str:
    """The page for these `results` and `failures`, by table name.

    Args:
        model: The model's name, for the heading.
        galleries: Rows of `sample-grads` under each heading, with `previews` by their `sample`.
        record: The run's record, as JSON.
    """
    panels = {key: panels_of(results[key]) for key in TABLES[1:] if key in results}
    setup = next(iter(results.values())).setup
    sections = [_section(title, keys, results, panels, setup) for title, keys in _SECTIONS.items()]
    if trends := [panel for each in panels.values() for panel in each if panel.over_training]:
        sections.insert(0, _Section("Over training", (), trends))
    # A note on one section alone stays with it.
    counts = Counter(note for section in sections for note in section.notes)
    for section in sections:
        section.notes = [note for note in section.notes if counts[note] == 1]
    notes = [note for note, count in counts.items() if count > 1]
    findings = _findings(results["doctor"].table) if "doctor" in results else []
    if "doctor" in results:
        notes += [note for note in results["doctor"].notes if note not in counts]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        model=model,
        setup=setup,
        results=results,
        failures=failures,
        findings=findings[:_MOST_FINDINGS],
        more_findings=max(0, len(findings) - _MOST_FINDINGS),
        sections=sections,
        galleries={
            heading: [card(row, previews[row["sample"]]) for row in rows.to_dict("records")]
            for heading, rows in galleries.items()
        },
        notes=notes,
        record=json.loads(record),
        record_text=record,
        address=lambda panel: data_address(drawn([panel], "svg"), "image/svg+xml"),
        grouped=by_reason,
        place_of=place_of,
    )


def by_reason(failures: Mapping[str, str], keys: Iterable[str]) -> list[str]:
    """A sentence for those of `keys` that failed for each reason."""
    failed = defaultdict(list)
    for key in keys:
        if key in failures:
            failed[failures[key]].append(key)
    return [f"{listing(names)} could not run: {reason}" for reason, names in failed.items()]


def _section(
    title: str,
    keys: Sequence[str],
    results: Mapping[str, Result],
    panels: Mapping[str, list[Panel]],
    setup: str,
) -> _Section:
    own = [panel for key in keys for panel in panels.get(key, ()) if not panel.over_training]
    section = _Section(title, keys, own)
    if ran := [results[key] for key in keys if key in results]:
        # The views of one analysis say the same, the last most fully.
        section.summary = " ".join(ran[-1].summary)
        section.setup = "" if ran[-1].setup == setup else ran[-1].setup
        section.notes = list(dict.fromkeys(note for result in ran for note in result.notes))
    return section


def _findings(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """The rows. What a sweep finds at several checkpoints is given as the last one has it."""
    if "checkpoint" not in table:
        return table.to_dict("records")
    rows = []
    for _, alike in table.groupby(["severity", "check"], sort=False):
        earlier = listing(alike["checkpoint"].unique()[:-1].tolist(), 3)
        rows += last_checkpoint(alike).assign(earlier=earlier).to_dict("records")
    return rows


def _shown(value: Any) -> Any:
    """Every value on the page passes through here before it is escaped."""
    if isinstance(value, float):
        return short(float(f"{value:.3g}")) if abs(value) < 1e308 else str(value)
    return value if isinstance(value, Markup) else printable(str(value), keep="\n\t")
