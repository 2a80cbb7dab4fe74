"""`doctor`: what is wrong, and what should I try?"""

from typing import Unpack, cast

import numpy as np

from gradcli.analyses.findings.diagnosis import Diagnosis, concluded, diagnosed
from gradcli.analyses.findings.evidence import Tolerant, gathered
from gradcli.analyses.running import analyse
from gradcli.analyses.series import at_each_checkpoint
from gradcli.arguments import require_choice
from gradcli.engine.engine import Engine
from gradcli.loading.losses import NotPerSample
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result


def doctor(problem: Problem, fail_on: str | None = None, **options: Unpack[Options]) -> Result:
    """Look for the common reasons why a network does not train: a row per finding, worst first.

    Args:
        problem: What to examine.
        fail_on: `warning` or `error`: set the result's `failed` if there is a finding that severe.
        **options: Overrides of the problem's settings. With `checkpoints`, each is examined, and
            `suspect_labels` ranks the samples by their mean loss over all of them.
    """
    if fail_on is not None:
        require_choice("fail_on", fail_on, ("warning", "error"))
    diagnoses = at_each_checkpoint(diagnose, problem, options)
    return concluded(problem.samples, diagnoses, fail_on)


def diagnose(problem: Problem, options: Options) -> Diagnosis:
    """The diagnosis of the problem's present weights."""

    def body(engine: Engine) -> Diagnosis:
        return diagnosed(engine, gathered(engine))

    options = {**options, "skip_nonfinite": True}
    try:
        return cast(Diagnosis, analyse(problem, options, body, True, Tolerant))
    except NotPerSample:
        diagnosis = cast(Diagnosis, analyse(problem, options, body, False, Tolerant))
    diagnosis.losses = np.full_like(diagnosis.losses, np.nan)
    diagnosis.notes.append("The loss exists only for whole batches, so labels were not checked.")
    return diagnosis
