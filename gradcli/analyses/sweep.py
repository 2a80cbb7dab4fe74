"""`checkpoints`: one run of an analysis per checkpoint."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from gradcli.result import Result

P = ParamSpec("P")


def swept(analysis: Callable[P, Result]) -> Callable[P, Result]:
    """Make `analysis` a public one: its result carries its name."""

    @wraps(analysis)
    def public(*args: P.args, **kwargs: P.kwargs) -> Result:
        result = analysis(*args, **kwargs)
        result.analysis = analysis.__name__.replace("_", "-")
        return result

    return public
