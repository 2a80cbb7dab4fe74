"""A report's results as one HTML page that needs no other file, no network and no script."""

import json
from collections.abc import Mapping
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from gradcli.render.console import printable
from gradcli.render.figures import Panel, drawn, panels_of
from gradcli.render.figures.scales import short
from gradcli.render.report.folder import TABLES
from gradcli.render.report.gallery import card, data_address
from gradcli.result import Result

FINDING_COLUMNS = ["severity", "check", "where", "value", "advice"]

_SECTIONS = {
    "Layers": ("grads",),
    "Samples": ("sample-grads",),
    "Signal and noise": ("variance", "snr", "noise-scale"),
    "Curvature": ("hessian-diag",),
    "Sensitivity": ("jacobian",),
}
_MOST_FINDINGS = 40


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
    sections = [
        {
            "title": title,
            "tables": keys,
            "summary": _summary([results[key] for key in keys if key in results]),
            "figures": [
                _figure(p) for key in keys for p in panels.get(key, ()) if not p.over_training
            ],
        }
        for title, keys in _SECTIONS.items()
    ]
    if trends := [_figure(p) for each in panels.values() for p in each if p.over_training]:
        sections.insert(
            0, {"title": "Over training", "tables": (), "summary": [], "figures": trends}
        )
    findings = results["doctor"].table if "doctor" in results else pd.DataFrame()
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
        setup=next(iter(results.values())).setup,
        results=results,
        failures=failures,
        findings=findings.head(_MOST_FINDINGS).to_dict("records"),
        more_findings=max(0, len(findings) - _MOST_FINDINGS),
        sections=sections,
        galleries={
            heading: [card(row, previews[row["sample"]]) for row in rows.to_dict("records")]
            for heading, rows in galleries.items()
        },
        notes=list(dict.fromkeys(note for result in results.values() for note in result.notes)),
        record=json.loads(record),
        record_text=record,
        defined=pd.notna,
    )


def _summary(results: list[Result]) -> list[str]:
    """The last result's sentences: the views of one analysis say the same, the last most fully."""
    return results[-1].summary if results else []


def _figure(panel: Panel) -> dict[str, Any]:
    return {"panel": panel, "address": data_address(drawn([panel], "svg"), "image/svg+xml")}


def _shown(value: Any) -> Any:
    """Every value on the page passes through here before it is escaped."""
    if isinstance(value, float):
        return short(float(f"{value:.3g}")) if abs(value) < 1e308 else str(value)
    return value if isinstance(value, Markup) else printable(str(value), keep="\n\t")
