"""`report`: all of it, to read or send on. It joins the analyses to their rendering."""

from pathlib import Path
from typing import Unpack

import pandas as pd

from gradcli import ranks
from gradcli.analyses.survey import survey
from gradcli.errors import InputError
from gradcli.loading.previews import previews
from gradcli.loading.problem import Options, Problem
from gradcli.record import record_text
from gradcli.render.report.folder import PAGE, check_folder, write_folder
from gradcli.render.report.gallery import galleries
from gradcli.render.report.page import FINDING_COLUMNS, by_reason, page
from gradcli.result import Result

_TYPICAL_SAMPLES = 48


def report(problem: Problem, out: str | Path = "report", **options: Unpack[Options]) -> Result:
    """Write one self-contained `index.html`, each table as CSV, and `record.json`.

    Args:
        problem: What to analyse.
        out: The folder, which is made if need be. An earlier report in it is replaced.
        **options: Overrides of the problem's settings.

    Returns:
        The findings, as `doctor` gives them.
    """
    if not isinstance(problem, Problem):
        raise InputError(f"Expected a Problem, got {type(problem).__name__}. See gradcli.load.")
    folder, settings = Path(out), problem.settings.updated(options)
    if "checkpoints" in options:  # an iterator can be read only once
        options["checkpoints"] = settings.checkpoints
    data = problem.recipe.data if problem.recipe else ()
    if ranks.leads():
        check_folder(folder, [value for _, value in data if isinstance(value, Path)])
    found = survey(problem, **options)
    results = found.results
    if not ranks.leads():
        return Result(pd.DataFrame(columns=FINDING_COLUMNS))

    shown, seen = {}, {}
    if "sample-grads" in results:
        shown = galleries(results["sample-grads"].table)
        positions = [sample for rows in shown.values() for sample in rows["sample"].tolist()]
        analysed = results["sample-grads"].table["sample"].unique()
        typical = analysed[:: -(-len(analysed) // _TYPICAL_SAMPLES)].tolist()
        seen = previews(problem.samples, positions, typical, settings.seed)
    record = record_text(problem, "report", {**options, "out": folder})
    html = page(type(problem.model).__name__, results, found.failures, shown, seen, record)
    write_folder(folder, html, {key: result.table for key, result in results.items()}, record)

    findings = results.get("doctor") or Result(pd.DataFrame(columns=FINDING_COLUMNS))
    missing = by_reason(found.failures, found.failures)
    return Result(
        findings.table,
        next(iter(results.values())).setup,
        [*findings.summary, f"Open {folder / PAGE} in a browser."],
        [*findings.notes, *missing],
        analysis="report",
    )
