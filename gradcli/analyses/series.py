"""For an analysis that draws its own conclusion from all the checkpoints."""

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from gradcli.analyses.sweep import each_checkpoint
from gradcli.loading.problem import Options, Problem

T = TypeVar("T")


def at_each_checkpoint(
    work: Callable[[Problem, Options], T], problem: Problem, options: Options
) -> dict[str, T]:
    """What `work` gives at each checkpoint, by label. With none, the one label is empty."""
    options = options.copy()
    inherited = problem.settings.checkpoints if isinstance(problem, Problem) else None
    checkpoints = options.pop("checkpoints", inherited)
    if checkpoints is None or not isinstance(problem, Problem):
        return {"": work(problem, {**options, "checkpoints": None})}
    with closing(each_checkpoint(problem, checkpoints)) as problems:
        return {label: work(view, options) for label, view in problems}
