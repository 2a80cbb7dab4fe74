"""Every table that a report shows, for one problem."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Unpack, cast

from gradcli import ranks
from gradcli.analyses.affordable import affordable_hessian, affordable_jacobian
from gradcli.analyses.doctor import diagnose
from gradcli.analyses.findings.diagnosis import Diagnosis, concluded
from gradcli.analyses.grads import grads
from gradcli.analyses.influence import Ranking
from gradcli.analyses.sample_grads import sample_grads
from gradcli.analyses.series import at_each_checkpoint
from gradcli.analyses.shared import VIEWS, shared_results
from gradcli.analyses.sweep import joined
from gradcli.analyses.variance import variance
from gradcli.errors import InputError, RunError, listing
from gradcli.loading.problem import Options, Problem
from gradcli.result import Result

_Analysis = Callable[[Problem, Options], Result]


def _view(by: str) -> _Analysis:
    return lambda problem, options: variance(problem, by, **options)


_ALONE: dict[str, _Analysis] = {
    "doctor": diagnose,
    "grads": lambda problem, options: grads(problem, "layer", **options),
    "sample-grads": lambda problem, options: sample_grads(problem, **options),
    **{key: _view(by) for key, by in VIEWS.items()},
    "hessian-diag": affordable_hessian,
    "jacobian": affordable_jacobian,
}


@dataclass
class Survey:
    """The `results` of the analyses that ran, and the reason for each of the `failures`."""

    results: dict[str, Result] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def survey(problem: Problem, **options: Unpack[Options]) -> Survey:
    """Run each analysis of a report. One that cannot run does not stop the rest.

    One that fails at only some checkpoints keeps the others, with a note. A problem that gives no
    gradient at all raises its error.
    """
    surveys, found = at_each_checkpoint(_at_present_weights, problem, options), Survey()
    for key in _ALONE:
        results = {at: one.results[key] for at, one in surveys.items() if key in one.results}
        failures = {at: one.failures[key] for at, one in surveys.items() if key in one.failures}
        reason = next(iter(failures.values()), "")
        if not results:
            found.failures[key] = reason
            continue
        if key == "doctor":
            result = concluded(problem.samples, cast(dict[str, Diagnosis], results))
        elif "" in results:
            result = results[""]
        elif key == "sample-grads":
            result = Ranking(None, None).applied(joined(results))
        else:
            result = joined(results)
        if failures:
            result.notes.append(f"It could not run at {listing(list(failures), 3)}: {reason}")
        found.results[key] = replace(result, analysis="variance" if key in VIEWS else key)
    if {"doctor", "grads"} <= found.failures.keys():
        grads(problem, **options)  # raises what is wrong with the problem itself
    return found


def _at_present_weights(problem: Problem, options: Options) -> Survey:
    found = Survey()
    try:
        found.results = shared_results(problem, options)
    except ranks.Lost:
        raise
    except Exception:
        pass  # each analysis now runs alone, and so gives its own reason
    for key, analysis in _ALONE.items():
        if key in VIEWS and "variance" in found.failures:
            found.failures[key] = found.failures["variance"]
        elif key not in found.results:
            try:
                found.results[key] = analysis(problem, options)
            except ranks.Lost:
                raise
            except Exception as error:
                own = isinstance(error, InputError | RunError)
                found.failures[key] = str(error) if own else f"{type(error).__name__}: {error}"
    return found
