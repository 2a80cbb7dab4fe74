"""Every table that a report shows, for one problem."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Unpack

from gradcli.analyses.doctor import doctor
from gradcli.analyses.grads import grads
from gradcli.analyses.hessian_diag import hessian_diag
from gradcli.analyses.jacobian import jacobian
from gradcli.analyses.sample_grads import sample_grads
from gradcli.analyses.variance import variance
from gradcli.errors import InputError, RunError
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result

_ANALYSES: dict[str, Callable[..., Result]] = {
    "doctor": doctor,
    "grads": partial(grads, by="layer"),
    "sample-grads": sample_grads,
    "variance": partial(variance, by="layer"),
    "snr": partial(variance, by="snr"),
    "noise-scale": partial(variance, by="model"),
    "hessian-diag": partial(hessian_diag, by="layer"),
    "jacobian": jacobian,
}


@dataclass
class Survey:
    """The `results` of the analyses that ran, and the reason for each of the `failures`."""

    results: dict[str, Result] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def survey(problem: Problem, **options: Unpack[Options]) -> Survey:
    """Run each analysis of a report. One that cannot run does not stop the rest."""
    found = Survey()
    for key, analysis in _ANALYSES.items():
        try:
            found.results[key] = analysis(problem, **options)
        except (InputError, RunError) as error:
            found.failures[key] = str(error)
    return found
